// Each key is declared in one of the keys_*.cc files and nowhere else. A default may be derived from
// keys above it, and from any key whose own default is a constant.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <type_traits>

#include "compiler/config/key.h"
#include "compiler/config/spec.h"

namespace mplan {

inline constexpr int kMaxGpus = 1 << 20;
inline constexpr int kMaxLayers = 10'000;
inline constexpr int kMaxLength = 1 << 24;
inline constexpr int kMaxHeads = 1 << 14;
inline constexpr int kMaxFeedForward = 1 << 22;
inline constexpr int kMaxExperts = 4096;
inline constexpr int kMaxTopK = 16;

// Every key, in the order of the reference page, each bound to its field of one spec.
class KeyTable {
 public:
  KeyTable();
  KeyTable(const KeyTable&) = delete;
  KeyTable& operator=(const KeyTable&) = delete;

  Spec& spec() { return spec_; }
  const std::deque<Key>& keys() const { return keys_; }

  const Key* Find(std::string_view name) const;
  KeyList Tables() const;  // Each before the tables inside it.
  bool IsTable(std::string_view name) const;
  KeyList Rivals(const Key& key) const;  // The keys that it excludes.

 private:
  template <typename T>
  Key& Add(std::string_view name, T& field, std::string_view help);

  void DeclareShape();
  void DeclareBlock();
  void DeclareAttention();
  void DeclareMla();
  void DeclareDeltaNet();
  void DeclarePositions();
  void DeclareRopeScaling();
  void DeclareYarn(const Condition& yarn);
  void DeclareOtherLosses();
  void DeclareExperts();
  void DeclareRouter();
  void DeclareSigmoidRouter();
  void DeclareCluster();
  void DeclareLayout();
  void DeclareExpertLayout();
  void DeclareCommunication();
  void DeclareNccl(const std::string& kind, const Condition& exists);
  void DeclareBatches();
  void DeclareTraining();
  void DeclareEvaluation();
  void DeclareRate();
  void DeclareAdam();
  void DeclareGroups();
  void DeclareMuon();
  void DeclareLossScale();
  void DeclareData();
  void DeclareCheckpoints();
  void DeclareLog();
  void DeclareCapture();
  void DeclareCaptureSinks();
  void DeclareJob();

  Spec spec_;
  std::deque<Key> keys_;
  Effect section_effect_ = Effect::kModel;  // Of the keys being declared, unless one says otherwise.
};

template <typename T>
Key& KeyTable::Add(std::string_view name, T& field, std::string_view help) {
  Key& key = keys_.emplace_back();
  key.name = name;
  key.help = help;
  key.effect = section_effect_;
  if constexpr (std::is_enum_v<T>) {
    key.type = KeyType::kText;
    key.read = [&key, &field] { return Value(key.choices.at(static_cast<size_t>(field)).front()); };
    key.write = [&key, &field](const Value& value) {
      field = static_cast<T>(key.ChoiceIndex(std::get<std::string>(value)));
    };
  } else {
    key.type = static_cast<KeyType>(Value(field).index());
    key.read = [&field] { return Value(field); };
    key.write = [&field](const Value& value) { field = std::get<T>(value); };
  }
  return key;
}

// The dotted name of every key.
KeyList KeyNames();

// The keys that decide the data-parallel size, and that size: at least 1, even for a bad layout.
KeyList LayoutKeys();
int64_t DataParallelSize(const Spec& spec);

// The ranks that hold the same part of the same experts: at least 1 too.
int64_t ExpertDataParallelSize(const Spec& spec);

}  // namespace mplan
