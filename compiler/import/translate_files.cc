// Data, checkpoints and logs.
#include <fmt/core.h>

#include <algorithm>

#include "compiler/config/text.h"
#include "compiler/import/translate.h"

namespace mplan::importer {
namespace {

// Reports a path that cannot be spelt, unless the key is overridden.
std::optional<std::string> NeedPath(const Translation& run, std::string_view flag, const std::string& word,
                                    const std::string& key) {
  std::optional<std::string> path = run.Path(word);
  if (!path) run.draft.Parse(key, InFolder(run.launch.folder, word), run.Because(flag));
  return path;
}

std::optional<std::string> FolderOf(const Translation& run, std::string_view flag, const std::string& key) {
  const GivenFlag* given = run.flags.Find(flag);
  if (given == nullptr) return std::nullopt;
  std::optional<std::string> path = NeedPath(run, flag, given->values[0], key);
  while (path && path->size() > 1 && path->ends_with('/')) path->pop_back();
  return path;
}

void TranslateBlend(const Translation& run, const GivenFlag& flag) {
  const std::vector<std::string>& words = flag.values;
  const auto is_number = [](const std::string& word) { return ParseNumber(word).has_value(); };
  if (HasUnknown(words[0]) && std::ranges::any_of(words, is_number)) {
    // It may be a weight, nothing, or the start of the blend, but it is no path.
    run.draft.Parse("data.paths", words[0], run.Because(flag.name));
    return;
  }
  for (const std::string& word : words) {
    if (std::ranges::none_of(run.session.unknowns.In(word), &Unknown::may_be_list)) continue;
    run.draft.Parse("data.paths", word, run.Because(flag.name));
    return;
  }
  const bool is_weighted = words.size() > 1 && is_number(words[0]);
  if (is_weighted && words.size() % 2 == 1) {
    run.session.report.Fail(flag.place, "bad-flag",
                            fmt::format("`{}` needs one weight before each path", flag.name));
    return;
  }
  std::vector<std::string> paths;
  std::vector<std::string> weights;
  for (size_t i = 0; i < words.size(); ++i) {
    if (is_weighted && i % 2 == 0) {
      weights.push_back(words[i]);
    } else if (const std::optional<std::string> path = NeedPath(run, flag.name, words[i], "data.paths")) {
      paths.push_back(*path);
    } else {
      return;
    }
  }
  run.draft.Set("data.paths", paths, run.Because(flag.name));
  if (is_weighted && !run.draft.IsOverridden("data.paths"))
    run.draft.Parse("data.weights", Join(weights, ","), run.Because(flag.name));
}

void TranslateData(const Translation& run) {
  const GivenFlag* training_only = run.flags.Find("train-data-path");
  const GivenFlag* blend = training_only != nullptr ? training_only : run.flags.Find("data-path");
  if (blend != nullptr && !run.flags.Has("mock-data")) {
    TranslateBlend(run, *blend);
  } else if (!run.flags.Has("mock-data") && !run.draft.Has("data.paths")) {
    run.Warn("", "no-data", "the launch names no data, so this config trains on random tokens",
             {"set `data.paths`"});
  }
  if (run.draft.Has("data.paths") && run.draft.Integer("train.eval_steps") > 0 &&
      !run.draft.Has("data.validation_paths"))
    run.draft.Parse("data.eval_mode", "blend",
                    run.Because("", "Megatron's. Without it, each dataset has a loss"));
  if (run.flags.Has("mock-data") && !run.draft.Has("data.paths"))
    run.draft.Set("data.synthetic", true, run.Because("mock-data"));
  if (const auto loader = run.Text("dataloader-type", "data.order"); loader && Folded(*loader) != "cyclic") {
    run.flags.Refuse(*run.flags.Find("dataloader-type"), "a loader other than `single` or `cyclic`");
  } else if (loader) {
    run.draft.Parse("data.order", "cyclic",
                    run.Because("dataloader-type", "The same in every layout, unlike Megatron's"));
  }
  if (training_only != nullptr) {
    run.draft.Parse("data.split", "1,0,0", run.Because("train-data-path"));
  } else if (std::optional<std::string> split = run.Text("split", "data.split")) {
    // Megatron-LM picks out the numbers, whatever is around them.
    std::ranges::replace_if(*split, [](char c) { return !IsDigit(c) && c != '.'; }, ' ');
    run.draft.Parse("data.split", Join(Words(*split), ","), run.Because("split"));
  } else {
    run.draft.Parse("data.split", "969,30,1", run.Because("", kMegatronsDefault));
  }
}

void TranslateCheckpoints(const Translation& run) {
  Draft& draft = run.draft;
  const GivenFlag* save = run.flags.Find("save");
  const GivenFlag* load = run.flags.Find("load");
  const std::optional<std::string> folder = FolderOf(run, "save", "checkpoint.dir");
  if (folder) draft.Set("checkpoint.dir", *folder, run.Because("save", "The run also resumes from here"));
  if (!draft.Has("checkpoint.dir")) {
    run.Warn("", "no-checkpoints", "the run saves no checkpoints, so its weights are lost when it ends",
             {"set `checkpoint.dir`"});
  } else {
    draft.Parse("checkpoint.keep", "0", run.Because("", "All of them, as Megatron does"));
  }
  const std::string route =
      "to go on from one, convert it to Hugging Face's format and name that in `checkpoint.init_from`";
  if (folder && !draft.IsOverridden("checkpoint.dir")) {
    run.Warn("save", "megatron-checkpoints",
             fmt::format("`mrun` will refuse `{}` if it holds Megatron-LM's checkpoints", *folder),
             {"give `checkpoint.dir` a new folder", route});
  }

  const bool resumes =
      save != nullptr && load != nullptr &&
      (save->values == load->values || (folder && folder == FolderOf(run, "load", "checkpoint.init_from")));
  for (const std::string_view flag : {"finetune", "no-load-optim"}) {
    if (resumes && run.flags.Has(flag))
      run.Warn(
          flag, "ignored-flag",
          fmt::format("despite `--{}`, a run resumes from its own folder with its optimizer and its step",
                      flag));
  }
  const std::string source = run.flags.Has("pretrained-checkpoint") ? "pretrained-checkpoint"
                             : resumes                              ? ""
                                                                    : "load";
  const std::optional<std::string> start = FolderOf(run, source, "checkpoint.init_from");
  if (!start || draft.IsOverridden("checkpoint.init_from")) return;
  draft.Set("checkpoint.init_from", *start, run.Because(source, "Weights only"));
  run.Warn(source, "megatron-checkpoints",
           fmt::format("the run takes only weights from `{}` and starts at step 1; `mrun` will refuse that "
                       "folder if it is "
                       "missing or holds Megatron-LM's checkpoints",
                       *start),
           {route, fmt::format("`--drop {}` starts from random weights", source)});
}

}  // namespace

void TranslateFiles(const Translation& run) {
  TranslateData(run);
  TranslateCheckpoints(run);
  const GivenFlag* events = run.flags.Find("tensorboard-dir");
  if (events == nullptr) return;
  if (const std::optional<std::string> path = run.Path(events->values[0])) {
    run.draft.Set("log.tensorboard_dir", *path, run.Because(events->name));
  } else if (!run.draft.Has("log.tensorboard_dir")) {
    run.Warn(events->name, "left-out", "`--tensorboard-dir` is left out, as its value is not known",
             {"set `log.tensorboard_dir`"});
  }
}

}  // namespace mplan::importer
