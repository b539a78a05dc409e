#include "compiler/config/keys.h"

#include <algorithm>

namespace mplan {

KeyTable::KeyTable() {
  section_effect_ = Effect::kModel;
  DeclareShape();
  DeclareBlock();
  DeclareAttention();
  DeclarePositions();
  DeclareOtherLosses();
  DeclareRopeScaling();
  DeclareMla();
  DeclareDeltaNet();
  DeclareExperts();
  DeclareRouter();
  DeclareSigmoidRouter();
  section_effect_ = Effect::kNone;
  DeclareCluster();
  DeclareLayout();
  DeclareExpertLayout();
  DeclareCommunication();
  section_effect_ = Effect::kTraining;
  DeclareBatches();
  DeclareTraining();
  DeclareEvaluation();
  DeclareRate();
  DeclareAdam();
  DeclareGroups();
  DeclareMuon();
  DeclareLossScale();
  DeclareData();
  section_effect_ = Effect::kNone;
  DeclareCheckpoints();
  DeclareLog();
  DeclareCapture();
  DeclareCaptureSinks();
  DeclareJob();
}

const Key* KeyTable::Find(std::string_view name) const {
  const auto found = std::ranges::find(keys_, name, &Key::name);
  return found == keys_.end() ? nullptr : &*found;
}

KeyList KeyTable::Tables() const {
  KeyList tables;
  for (const Key& key : keys_) {
    for (size_t dot = key.name.find('.'); dot != std::string::npos; dot = key.name.find('.', dot + 1)) {
      const std::string table = key.name.substr(0, dot);
      if (std::ranges::find(tables, table) == tables.end()) tables.push_back(table);
    }
  }
  return tables;
}

bool KeyTable::IsTable(std::string_view name) const {
  const std::string prefix = std::string(name) + '.';
  return std::ranges::any_of(keys_, [&prefix](const Key& key) { return key.name.starts_with(prefix); });
}

KeyList KeyTable::Rivals(const Key& key) const {
  KeyList rivals;
  for (const Key& other : keys_) {
    if (key.Excludes(other)) rivals.push_back(other.name);
  }
  return rivals;
}

KeyList KeyNames() {
  const KeyTable table;
  KeyList names;
  for (const Key& key : table.keys()) names.push_back(key.name);
  return names;
}

}  // namespace mplan
