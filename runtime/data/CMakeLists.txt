mplan_library(mrun_paths SOURCES expand_path.cc PUBLIC fmt::fmt)

mplan_library(mrun_data
  SOURCES dataset_writer.cc datasets.cc index_format.cc indexed_dataset.cc mapped_file.cc partial_file.cc split.cc
          samples/blended_samples.cc samples/cyclic_samples.cc samples/numpy_rules.cc samples/shuffled_samples.cc
          samples/synthetic_samples.cc tokenizer_record.cc
  PUBLIC mplan_schema mrun_paths nlohmann_json::nlohmann_json)

add_subdirectory(mdata)
