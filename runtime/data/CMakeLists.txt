mplan_library(mrun_paths SOURCES expand_path.cc PUBLIC fmt::fmt)

mplan_library(mrun_data
  SOURCES corpus.cc dataset_writer.cc datasets.cc history.cc index_format.cc indexed_dataset.cc mapped_file.cc
          partial_file.cc sample_order.cc split.cc tokenizer_record.cc
          samples/blended_samples.cc samples/cyclic_samples.cc samples/numpy_rules.cc samples/source_order.cc
          samples/source_samples.cc samples/synthetic_samples.cc samples/table.cc samples/table_cache.cc
  PUBLIC mplan_schema mrun_paths nlohmann_json::nlohmann_json
  PRIVATE mrun_file Threads::Threads)

add_subdirectory(mdata)
