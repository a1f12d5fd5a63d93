// From the pickle of a torch file to tensors and a state tree.
#pragma once

#include "interop/import/state_builder.hpp"
#include "interop/torch/container.hpp"

namespace dscheckpoint::torch {

class StateWriter {
public:
  // `prefix` starts the names of the tensors.
  StateWriter(interop::StateBuilder& out, Container file, std::string prefix);

  // A value that the tree cannot hold becomes an opaque node if the builder allows that. Else both
  // throw ErrorKind::usage, and name it and its place.
  void write_root();
  // For a shard of a set, whose root is a dictionary: the keys that `takes`, with their values.
  void write_root_items(const std::function<bool(std::string_view)>& takes);

private:
  using Value = pickle::Value;
  using Items = std::span<Value* const>;

  // torch_state.cpp
  void placing_errors(const std::function<void()>& work);
  void spend(std::uint64_t bytes);
  [[nodiscard]] std::string name();
  void write(const Value& value);
  void write_known(const Value& value);
  void write_at(const Value& key, const Value& value);
  void write_key(const Value& key);
  void write_string(std::string_view value);
  void write_bytes(const Value& value);
  void write_items(Items items);
  void write_list(Items items);
  void write_tuple(Items items);
  void write_set(std::string_view tag, Items items);
  void write_mapping(std::string_view tag, Items items, const Value* metadata = nullptr);
  void write_tensor(const Tensor& tensor, const std::string& wanted);
  std::string store(const Tensor& tensor, const std::string& wanted);
  std::string store_once(const Value& identity, const std::function<std::string()>& add);
  interop::Region hold(std::string bytes);
  void refuse_as_key() const;

  // torch_objects.cpp
  void write_object(const Value& object);
  void write_opaque(const Value& value, const std::string& type);
  static std::string type_of(const Value& value);
  void write_class(std::string_view registered_name, const std::function<void()>& write_content,
                   const std::function<void()>& write_attributes = {});
  bool write_collection(const Value& object);
  bool write_standard(const Value& object);
  bool write_numpy(const Value& object);
  bool write_generator(const Value& object);
  void write_array(const Value& object, const Value& dtype, const Value& shape, bool fortran_order,
                   const Value& bytes);

  interop::StateBuilder& out_;
  json::Writer& tree_;
  Container file_;
  std::string prefix_;
  std::vector<const Value*> open_; // the values that are being written
  std::unordered_set<const Value*> surveyed_;

  // The keys that lead to the value being written. An exception leaves them as they are.
  std::vector<const Value*> path_;
  std::deque<Value> indices_; // those keys that are positions
  std::uint64_t value_count_ = 0;
  unsigned depth_ = 0;
  unsigned key_depth_ = 0;
  // A pickle can refer to one value any number of times, and the tree spells each of them out.
  std::uint64_t tree_budget_bytes_ = 0;
  std::uint64_t held_budget_bytes_ = 0;
  std::uint64_t tensor_budget_bytes_ = 0;
  std::unordered_map<std::string, std::string> view_names_;
  std::unordered_map<const Value*, std::string> value_names_;
};

} // namespace dscheckpoint::torch
