// The files of one DeepSpeed tag, whether DeepSpeed wrote them or an adapter keeps them in a state.
#pragma once

#include "interop/conversion/origin.hpp"

namespace dscheckpoint::interop {

class DeepSpeedTag {
public:
  // A parsed state, and its tensors.
  struct Holder {
    explicit Holder(Derivation own);

    Derivation derivation;
    state::Tree tree;
    std::unordered_map<std::string_view, const DerivedTensor*> tensors; // by name
  };
  struct File {
    std::shared_ptr<const Holder> holder;
    json::Value root;
  };

  static DeepSpeedTag in_folder(aio::Context& context, const Origin& folder);
  // Returns none unless the state holds such files: as the DeepSpeed adapter saves them, or with
  // `is_nested` in a folder of Trainer's or Accelerate's checkpoint.
  static std::optional<DeepSpeedTag> in_state(aio::Context& context, const Derivation& derivation,
                                              bool is_nested);

  [[nodiscard]] const store::Place& place() const { return place_; }
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] File open(const std::string& name);
  // Of the files that have been opened.
  [[nodiscard]] const std::vector<std::shared_ptr<const TensorSet>>& sets() const { return sets_; }

private:
  DeepSpeedTag(aio::Context& context, store::Place place)
      : context_(&context), place_(std::move(place)) {}

  aio::Context* context_;
  store::Place place_;
  std::vector<std::string> names_;
  std::map<std::string, File> in_state_;
  std::vector<std::shared_ptr<const TensorSet>> sets_;
};

// Throws ErrorKind::usage unless the origin is a tag, of either kind.
DeepSpeedTag open_tag(aio::Context& context, const Origin& origin);

} // namespace dscheckpoint::interop
