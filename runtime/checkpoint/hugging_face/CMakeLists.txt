mplan_library(mrun_hugging_face
  SOURCES families.cc json_file.cc model_folder.cc read_config.cc tensor_layout.cc weight_files.cc
          write_config.cc
          sentencepiece_json.cc special_tokens.cc tokenizer_description.cc tokenizer_identity.cc
          tokenizer_parts.cc
  PUBLIC mrun_checkpoint)
