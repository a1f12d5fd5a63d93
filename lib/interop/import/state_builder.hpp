// Gathers the tensors of converted files, and the state tree that docs/state.md defines.
#pragma once

#include "format/state/writer.hpp"
#include "interop/foreign.hpp"
#include "interop/import/array_view.hpp"
#include "interop/import/shared_values.hpp"
#include "interop/numpy/numpy_type.hpp"

#include <unordered_map>

namespace dscheckpoint::interop {

inline constexpr std::string_view unknown_advice =
    "To keep its tensors and leave the rest of it out, ask to skip unknown classes "
    "(--skip-unknown, "
    "or opaque=True in a load). To store the file as it is, save the folder that holds it";

class StateBuilder {
public:
  // The tensors that `contents` already has keep their names.
  explicit StateBuilder(Contents& contents, const SlabCache::Settings& settings = {});

  Unknown unknown = Unknown::refused;
  state::Writer tree; // takes exactly one node
  SharedValues shared;
  bool marks_repeats = true; // not in a group, whose ranks' states must have the same members
  const Poll poll;
  const std::shared_ptr<SlabCache> slabs;

  // Each returns the name given, which is `wanted` unless that is empty or taken.
  std::string add_tensor(const std::string& wanted, DType dtype, Shape shape, const Region& bytes);
  std::string add_alias(const std::string& wanted, const std::string& target);
  // `view` is a dense layout of all of `bytes`.
  std::string add_array(const std::string& wanted, const numpy::Type& type, const ArrayView& view,
                        const Region& bytes);

  void write_array_node(const std::string& name, const numpy::Type& type, const ArrayView& view);
  // Adds the member "strides" to the open node, unless the view is row-major.
  void write_strides(const ArrayView& view);
  void note_opaque(const std::string& place, const std::string& type);
  [[nodiscard]] std::string opaque_warning() const; // empty if there are none
  void finish();                                    // sets the state of the contents

private:
  std::string claim_name(const std::string& wanted);

  Contents& contents_;
  std::unordered_map<std::string, std::uint64_t> names_; // how often each was wanted
  std::uint64_t opaque_count_ = 0;
  std::string opaque_names_; // of the first few
};

} // namespace dscheckpoint::interop
