include(${PROJECT_SOURCE_DIR}/cmake/Arrow.cmake)
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(MDATA_LIBRARIES REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc libzstd)
# Its pkg-config file would also link the trainer.
find_path(MPLAN_SENTENCEPIECE_INCLUDE sentencepiece_processor.h REQUIRED)
find_library(MPLAN_SENTENCEPIECE_LIBRARY sentencepiece REQUIRED)

mplan_library(mdata_readers
  SOURCES batcher.cc documents.cc input_format.cc json_record.cc line_reader.cc text_source.cc tokenizer_files.cc
          zstd_stream.cc tables/arrow.cc tables/parquet.cc tables/table.cc
          tokenizers/added_tokens.cc tokenizers/bpe.cc tokenizers/bytes.cc
          tokenizers/character_map.cc tokenizers/normalizer.cc tokenizers/pipeline.cc tokenizers/regex.cc
          tokenizers/regex_dialect.cc tokenizers/sentencepiece.cc tokenizers/tokenizer_json.cc
          tokenizers/unicode.cc tokenizers/unicode_versions.cc tokenizers/unigram.cc
  PUBLIC mrun_data mrun_hugging_face ZLIB::ZLIB PkgConfig::MDATA_LIBRARIES
  PRIVATE Arrow::parquet "${MPLAN_SENTENCEPIECE_LIBRARY}")
target_include_directories(mdata_readers SYSTEM PRIVATE "${MPLAN_SENTENCEPIECE_INCLUDE}")

mplan_program(mdata
  SOURCES encoder_pool.cc inputs.cc inspect.cc interrupt_cleanup.cc libraries.cc main.cc merge.cc output.cc part.cc
          progress_bar.cc samples.cc stored_parts.cc tokenize.cc
  PRIVATE mdata_readers mrun_continuation CLI11::CLI11 Threads::Threads)
pkg_search_module(SENTENCEPIECE QUIET sentencepiece)
set_source_files_properties(tokenize.cc PROPERTIES COMPILE_DEFINITIONS "MPLAN_RELEASE=\"${PROJECT_VERSION}\"")
set_source_files_properties(libraries.cc PROPERTIES
  COMPILE_DEFINITIONS "MPLAN_SENTENCEPIECE_VERSION=\"$<IF:$<BOOL:${SENTENCEPIECE_VERSION}>,${SENTENCEPIECE_VERSION},unknown>\"")

# Debian's SentencePiece exports its own, older Protobuf, and crashes beside the shared one. So ours is
# linked in and hidden.
get_filename_component(protobuf_folder "${Protobuf_LIBRARY}" DIRECTORY)
if(EXISTS "${protobuf_folder}/libprotobuf.a")
  set(hidden ALL)
  if(MPLAN_SANITIZE)  # Its allocator is an archive too, and must stay visible.
    set(hidden "libprotobuf.a:libmplan_proto.a:$<JOIN:$<TARGET_PROPERTY:mplan_options,MPLAN_ARCHIVES>,:>")
  endif()
  target_link_options(mdata_readers INTERFACE
    "LINKER:--as-needed,--exclude-libs,${hidden}"
    "LINKER:--whole-archive,${protobuf_folder}/libprotobuf.a,--no-whole-archive")
endif()
