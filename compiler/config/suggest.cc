#include "compiler/config/suggest.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "compiler/config/text.h"

namespace mplan {
namespace {

struct Advice {
  std::string_view names;
  std::string_view hint;
};

// Settings of other trainers that have no key here.
constexpr Advice kTrackers = {
    "wandb wandb_project wandb_entity wandb_exp_name use_wandb report_to mlflow",
    "run `mtrack` on the file of `mrun --metrics`, to send it to Weights & Biases or MLflow"};
constexpr std::array<Advice, 9> kAdvice = {{
    kTrackers,
    {"data dp data_parallel data_parallel_size world_size",
     "the data-parallel size is what remains: `cluster.nodes` x `cluster.gpus_per_node` over tensor x "
     "context x "
     "pipeline"},
    {"gradient_accumulation_steps grad_accum micro_batches num_microbatches",
     "it follows from `train.global_batch`, `train.micro_batch` and the data-parallel size"},
    {"overlap_grad_reduce overlap_param_gather use_flash_attn", "this is always on, so remove the key"},
    {"moe_grouped_gemm moe_permute_fusion",
     "experts always use grouped GEMMs, fused permutation and all-to-all, so remove the key"},
    {"make_vocab_size_divisible_by", "the vocabulary is padded as the layout needs, so remove the key"},
    {"epochs num_epochs num_train_epochs",
     "give the run's length as `train.steps`, `train.samples` or `train.tokens`"},
    {"tokenizer tokenizer_type tokenizer_model vocab_file merge_file",
     "datasets are already tokenized; give the vocabulary's size as `model.vocab`"},
    {"extends", "`extends` goes in the config file, above its first table"},
}};

constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kTableSynonyms = {{
    {"training", "train"},
    {"trainer", "train"},
    {"parallelism", "parallel"},
    {"optim", "optimizer"},
    {"dataset", "data"},
    {"logging", "log"},
    {"slurm", "job"},
    {"hardware", "cluster"},
    {"architecture", "model"},
}};

// These say nothing of what was meant, without their table.
constexpr std::string_view kVagueNames = "cache dir every file folder kind name path project size time type";

bool HasName(const std::vector<std::string>& names, const std::string& folded) {
  return std::ranges::find(names, folded, Folded) != names.end();
}

template <typename Predicate>
KeyList KeysWhere(const KeyTable& table, Predicate predicate) {
  KeyList keys;
  for (const Key& key : table.keys()) {
    if (predicate(key)) keys.push_back(key.name);
  }
  return keys;
}

KeyList Leaves(const KeyList& names) {
  KeyList leaves;
  for (const std::string& name : names) leaves.emplace_back(LeafOf(name));
  return leaves;
}

// Those in the given table, if there are any.
KeyList Prefer(std::string_view parent, KeyList keys) {
  const auto elsewhere = [parent](const std::string& key) { return TableOf(key) != parent; };
  if (!std::ranges::all_of(keys, elsewhere)) std::erase_if(keys, elsewhere);
  return keys;
}

KeyList KeysCalled(const KeyTable& table, const std::string& folded) {
  return KeysWhere(table, [&](const Key& key) {
    return Folded(LeafOf(key.name)) == folded || HasName(key.foreign_names, folded);
  });
}

// A misspelling of a key of the same table is likelier than one of any other name.
KeyList Guess(const KeyTable& table, std::string_view parent, std::string_view leaf) {
  const KeyList siblings = KeysWhere(table, [parent](const Key& key) { return TableOf(key.name) == parent; });
  std::optional<std::string> nearest = Nearest(leaf, Leaves(siblings));
  if (!nearest) {
    std::vector<std::string> names;
    for (const Key& key : table.keys()) {
      names.emplace_back(LeafOf(key.name));
      names.insert(names.end(), key.foreign_names.begin(), key.foreign_names.end());
    }
    nearest = Nearest(leaf, names);
  }
  return nearest ? Prefer(parent, KeysCalled(table, Folded(*nearest))) : KeyList{};
}

std::string FallbackHint(const KeyTable& table, std::string_view parent, std::string_view leaf) {
  if (parent.empty() && Nearest(leaf, {"extends"})) return "did you mean `extends`?";
  if (parent.empty() && Nearest(leaf, {"phase"}))
    return "a phase starts with the line `[[phase]]`, in a config";
  KeyList members = KeysWhere(table, [parent](const Key& key) { return TableOf(key.name) == parent; });
  for (const std::string& inner : table.Tables()) {
    if (TableOf(inner) == parent) members.push_back(inner);
  }
  if (parent.empty()) return "keys belong in a table: " + Alternatives(members, "`");
  return fmt::format("`[{}]` takes {}", parent, Alternatives(Leaves(members), "`"));
}

std::optional<std::string> GuessTable(const KeyTable& table, std::string_view parent, std::string_view leaf) {
  for (const auto& [synonym, meant] : kTableSynonyms) {
    if (parent.empty() && Folded(leaf) == synonym) return std::string(meant);
  }
  const KeyList tables = table.Tables();
  for (const KeyList& candidates : {Prefer(parent, tables), tables}) {
    const KeyList leaves = Leaves(candidates);
    if (const auto nearest = Nearest(leaf, leaves))
      return candidates[std::ranges::find(leaves, *nearest) - leaves.begin()];
  }
  return std::nullopt;
}

}  // namespace

UnknownKey ExplainUnknownKey(const KeyTable& table, const std::string& name, const Location& location) {
  const std::string_view parent = TableOf(name);
  const std::string_view leaf = LeafOf(name);
  Diagnostic diagnostic{
      .location = location, .code = "unknown-key", .message = fmt::format("unknown key `{}`", name)};
  for (const Advice& advice : kAdvice) {
    if (!HasName(Words(advice.names), Folded(leaf))) continue;
    diagnostic.hints.emplace_back(advice.hint);
    return {diagnostic, {}};
  }

  const auto plausible = [&](KeyList keys) {
    if (!parent.empty() && HasName(Words(kVagueNames), Folded(leaf)))
      std::erase_if(keys, [parent](const std::string& key) { return !key.starts_with(parent); });
    return keys;
  };
  KeyList meant = plausible(Prefer(parent, KeysCalled(table, Folded(leaf))));
  if (!meant.empty() && LeafOf(meant.front()) == leaf) {
    KeyList homes;
    for (const std::string& key : meant) homes.push_back(fmt::format("[{}]", TableOf(key)));
    diagnostic.code = "wrong-table";
    diagnostic.message = fmt::format("`{}` belongs in {}, not {}", leaf, Alternatives(homes, "`"),
                                     parent.empty() ? "at the top level" : fmt::format("in `[{}]`", parent));
    diagnostic.hints.push_back("its full name is " + Alternatives(meant, "`"));
    return {diagnostic, meant};
  }

  if (meant.empty()) meant = plausible(Guess(table, parent, leaf));
  if (meant.size() <= 2) {
    for (const std::string& key : meant)
      diagnostic.notes.push_back(fmt::format("`{}`: {}", key, table.Find(key)->help));
  }
  diagnostic.hints.push_back(meant.empty() ? FallbackHint(table, parent, leaf)
                                           : fmt::format("did you mean {}?", Alternatives(meant, "`")));
  return {diagnostic, meant};
}

UnknownTable ExplainUnknownTable(const KeyTable& table, const std::string& name, const Location& location) {
  Diagnostic diagnostic{
      .location = location, .code = "unknown-table", .message = fmt::format("unknown table `[{}]`", name)};
  if (HasName(Words(kTrackers.names), Folded(LeafOf(name)))) {
    diagnostic.hints.emplace_back(kTrackers.hint);
    return {diagnostic, {}};
  }
  const std::optional<std::string> meant = GuessTable(table, TableOf(name), LeafOf(name));
  diagnostic.hints.push_back(meant ? fmt::format("did you mean `[{}]`?", *meant)
                                   : FallbackHint(table, TableOf(name), ""));
  return {diagnostic, meant};
}

}  // namespace mplan
