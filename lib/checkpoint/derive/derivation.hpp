// Describes a new checkpoint in terms of existing ones, without reading a tensor.
//
// Every conversion is the same three steps: derive() describes a source as it is, other functions
// change that description, and the result is read through derived_set() or saved through
// contents_of(). Only the last step moves bytes, so any chain of changes takes a single pass.
#pragma once

#include "checkpoint/read/pattern_set.hpp"
#include "checkpoint/read/tensor_set.hpp"
#include "format/state/tree.hpp"

namespace dscheckpoint::checkpoint {

// Bytes of an existing set. `tensor` is as in TensorRange.
struct Stretch {
  const TensorSet* set;
  std::size_t tensor;
  std::uint64_t offset;
  std::uint64_t size_bytes;
};

// The row-major elements of a tensor, which are the stretches one after another.
struct Term {
  DType dtype = DType::u8;
  std::vector<Stretch> stretches;
  double weight = 1;

  // Returns the same for a range of its bytes, which must lie inside it.
  [[nodiscard]] Term part(std::uint64_t offset, std::uint64_t size_bytes) const;
  [[nodiscard]] std::uint64_t size_bytes() const;
};

// A tensor is its one term, or the weighted mean of several, cast to the tensor's own dtype.
using Recipe = std::vector<Term>;

struct DerivedTensor {
  std::string name;
  DType dtype = DType::u8;
  Shape shape;
  std::shared_ptr<const Recipe> recipe; // tensors that have the same one are tied
  // If it is not empty, TensorSet::load() delivers the tensor with its axes in this order.
  std::vector<std::size_t> axis_order = {};

  [[nodiscard]] std::uint64_t size_bytes() const { return byte_size(dtype, shape); }
  [[nodiscard]] bool is_copy() const {
    return recipe->size() == 1 && recipe->front().dtype == dtype;
  }
};

struct DerivedFile : FileData {
  std::optional<Stretch> stretch = std::nullopt; // takes the place of `data`
};

struct Derivation {
  std::vector<std::shared_ptr<const TensorSet>>
      sets; // all that are read; the first is the main one
  std::vector<DerivedTensor> tensors;
  std::vector<DerivedFile> files;
  std::vector<std::string> directories;
  Metadata metadata;
  std::string state;
};

// Also keeps what the context creates from now on as private as the set.
Derivation derive(aio::Context& context, std::shared_ptr<const TensorSet> set);

// The tensors and files have the same indexes in it. It has no pieces and no extents.
Manifest outline_of(const Derivation& derivation);

// The tensors that a state names. None unless it has a tree.
state::Tree::Tensors tensors_in_state(const std::string& source);

// Both go by the dotted names of values and by the paths of files, and return whether anything was
// left out. keep_only() turns the tensors of a file into ordinary ones. drop() takes them only with
// their file.
bool keep_only(Derivation& derivation, PatternSet& patterns);
bool drop(Derivation& derivation, PatternSet& patterns);

// Throws ErrorKind::usage if a pattern has matched nothing.
void check_all_matched(const PatternSet& patterns);

// Tells the state tree which tensors are gone, renamed or cast. `before` has them as they were, and
// `derivation.tensors` must have the same order. Call it without `before` if they are only gone.
void update_state(Derivation& derivation, std::span<const DerivedTensor> before = {});

} // namespace dscheckpoint::checkpoint
