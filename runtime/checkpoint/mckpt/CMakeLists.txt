mplan_library(mckpt_tokenizers
  SOURCES tokenizer_files.cc
  PUBLIC mrun_hugging_face)

mplan_program(mckpt
  SOURCES average.cc export.cc import.cc inspect.cc main.cc origin.cc same_model.cc staged_folder.cc transfer.cc
          weights_checkpoint.cc
  PRIVATE mckpt_tokenizers CLI11::CLI11)
