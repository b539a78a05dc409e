mplan_library(mplan_import
  SOURCES advice.cc argument_dump.cc draft.cc end_token.cc entry_points.cc files.cc flag_table.cc flags.cc
          idle_flags.cc import.cc job_options.cc layer_pattern.cc model_config.cc report.cc restatements.cc secrets.cc
          token_count.cc translate.cc translate_batch_schedule.cc
          translate_capture.cc translate_experts.cc translate_files.cc translate_fp8.cc translate_job.cc translate_model.cc translate_optimizer.cc
          translate_training.cc translate_variants.cc translate_vocabulary.cc unknowns.cc
          shell/arithmetic.cc shell/branches.cc shell/builtins.cc shell/conditions.cc shell/expand.cc
          shell/parameters.cc shell/parse_commands.cc shell/parse_words.cc shell/programs.cc shell/run.cc
          shell/shell.cc shell/submissions.cc shell/syntax.cc shell/variables.cc shell/writes.cc
  PUBLIC mplan_config
  PRIVATE mplan_compiler mplan_hugging_face nlohmann_json::nlohmann_json)
