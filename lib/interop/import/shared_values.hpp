// Records in a converted state tree what its values share: memory between tensors, and one object
// in several places. docs/state.md defines the members "view" and "shared".
//
// The tree is written as a stream, and neither is known until its end. So a value that may recur is
// written inside a marker, and finish() rewrites the tree if there is anything to record.
#pragma once

#include "format/json.hpp"
#include "interop/import/array_view.hpp"

#include <map>

namespace dscheckpoint::interop {

// A tensor of the tree, and where it lies in its storage.
struct PlacedTensor {
  std::string name;
  DType dtype = DType::u8;
  ArrayView view;
};

class SharedValues {
public:
  // Each of these tensors of one storage that lies inside a dense one becomes a view of it.
  void add_storage(std::vector<PlacedTensor> tensors);

  // The nodes inside markers with the same number come back as one object.
  std::uint64_t new_number() { return marker_count_++; }
  static void begin_marker(json::Writer& tree, std::uint64_t number);
  static void end_marker(json::Writer& tree);

  // Returns `state` with the notes, and without the markers.
  [[nodiscard]] std::string finish(std::string state) const;

private:
  std::map<std::string, std::string, std::less<>> views_; // the JSON of "view", by tensor name
  std::uint64_t marker_count_ = 0;
};

} // namespace dscheckpoint::interop
