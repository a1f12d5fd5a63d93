// From a state tree to the pickle of a torch file. It is the inverse of StateWriter.
#pragma once

#include "checkpoint/derive/derivation.hpp"
#include "format/state/tree.hpp"
#include "interop/torch/pickle_write.hpp"

#include <variant>

namespace dscheckpoint::torch {

using checkpoint::DerivedTensor;

using PickledStorage =
    std::variant<DerivedTensor, std::string>; // a tensor, or the bytes themselves

struct Pickled {
  std::string pickle;
  std::vector<PickledStorage> storages; // the key of each is its index here
};

// What the pickles of one conversion share.
struct PickleSource {
  PickleSource(aio::Context& own_context, const checkpoint::Derivation& derivation);

  aio::Context& context;
  state::Tree tree;
  std::unordered_map<std::string_view, const DerivedTensor*> tensors; // by name
  bool skips_unknown = false;   // an opaque value becomes the dictionary of its tensors
  std::uint64_t held_bytes = 0; // of the arrays and bytes that lie in the pickles themselves
};

class StatePickler {
public:
  StatePickler(PickleSource& source, const json::Value& root)
      : source_(source), root_(root), own_tensors_(source.tree.tensors_in(root)) {}

  // Throws ErrorKind::usage, with its place, for a value that a torch file cannot hold.
  Pickled run();

private:
  using Node = json::Value;

  // state_pickler.cpp
  void write(const Node& node);
  void write_unshared(const Node& node);
  void write_tagged(const Node& node, std::string_view tag, const Node& content);
  void write_at(std::string key, const Node& node);
  void write_items(const Node& node);   // of a list, a tuple or a set, one after another
  void write_entries(const Node& node); // a mapping's keys and values, in turn
  void write_dict(const Node& node);
  void write_mapping(const Node& node, std::string_view tag);
  std::optional<Node> attributes_of(const Node& node);
  const DerivedTensor& tensor_named(std::string_view name);
  std::string held(const Node& node); // the content of an array or of bytes
  void write_tensor(const Node& node);
  void write_tensor_arguments(const Node& node, bool requires_grad);
  void write_storage(const DerivedTensor& tensor, const Shape& strides, std::string_view device);
  void write_storage_id(std::size_t key, DType dtype, std::uint64_t size_bytes,
                        std::string_view device);

  // state_pickler_objects.cpp
  void write_array(const Node& node);
  void write_numpy_dtype(const std::string& descr);
  void write_object(const Node& node);
  bool write_torch_object(const Node& node, std::string_view name);
  bool write_python_object(const Node& node, std::string_view name);
  bool write_time(const Node& content, std::string_view name);
  bool write_generator(const Node& node, std::string_view name);
  bool write_instance(const Node& node, std::string_view name);
  void write_sparse(const Node& fields);
  void write_state(const std::optional<Node>& fields, const Node& node);

  PickleSource& source_;
  Node root_;
  state::Tree::Tensors own_tensors_;
  pickle::Writer out_;
  std::vector<std::string> path_; // the keys that lead to the value being written
  std::vector<PickledStorage> storages_;
  std::map<std::string, std::size_t> storage_keys_;
  std::map<std::string, std::uint32_t> memos_;
};

} // namespace dscheckpoint::torch
