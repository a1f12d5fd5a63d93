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
  void note_views();
  void spend(std::uint64_t bytes);
  [[nodiscard]] std::string name();
  void write(const Value& value);
  void write_or_leave_opaque(const Value& value);
  void write_known(const Value& value);
  void write_at(const Value& key, const Value& value);
  void write_key(const Value& key);
  void write_string(std::string_view value);
  void write_bytes(const Value& value);
  void write_items(Items items);
  void write_list(Items items);
  void write_tuple(Items items);
  void write_set(std::string_view tag, Items items);
  void write_mapping(std::string_view tag, Items items, Items attributes = {});
  void write_pairs(Items items);
  void write_attributes(Items items); // as a member of the open node
  // With `instance`, which is the tensor's value in the pickle, it also writes the attributes.
  void write_tensor(const Tensor& tensor, const std::string& wanted,
                    const Value* instance = nullptr);
  std::string store(const Tensor& tensor, const std::string& wanted);
  std::string store_once(const Value& identity, const std::function<std::string()>& add);
  interop::Region hold(std::string bytes);
  void refuse_as_key() const;

  // torch_objects.cpp
  void write_object(const Value& object);
  void write_opaque(const Value& value, const std::string& type);
  static std::string type_of(const Value& value);
  void write_class(std::string_view registered_name, const std::function<void()>& write_content,
                   const std::function<void()>& write_extras = {});
  bool write_collection(const Value& object);
  bool write_standard(const Value& object);
  bool write_numpy(const Value& object);
  bool write_generator(const Value& object);
  void write_array(const Value& object, const Value& dtype, interop::ArrayView view,
                   const Value& bytes);

  // torch_instances.cpp. Each returns false, having written nothing, for a value of another kind.
  [[nodiscard]] bool can_rebuild(std::string_view class_name, bool is_likely) const;
  void begin_record();
  void end_record(std::string_view registered_name, bool is_tensor);
  void write_field(std::string_view key, const Value& value);
  void write_outer_traits(const Unwrapped& tensor, const Shape& shape, bool requires_grad);
  bool write_composite_tensor(const Value& object);
  bool write_sparse(const Unwrapped& tensor);
  bool write_subclass(const Unwrapped& tensor);
  void write_quantized(const Unwrapped& tensor);
  bool write_constant(const Value& value);
  bool write_instance(const Value& object);

  interop::StateBuilder& out_;
  state::Writer& tree_;
  Container file_;
  std::string prefix_;
  std::vector<const Value*> open_; // the values that are being written
  std::unordered_set<const Value*> surveyed_;

  // The keys that lead to the value being written. An exception leaves them as they are.
  std::vector<const Value*> path_;
  std::deque<Value> indices_; // those keys that are positions or the fields of records
  std::uint64_t value_count_ = 0;
  unsigned depth_ = 0;
  unsigned key_depth_ = 0;
  unsigned subclass_depth_ = 0; // how many tensor subclasses the value lies in
  // A pickle can refer to one value any number of times, and the tree spells each of them out.
  std::uint64_t tree_budget_bytes_ = 0;
  std::uint64_t held_budget_bytes_ = 0;
  std::uint64_t tensor_budget_bytes_ = 0;
  std::unordered_map<std::string, std::string> view_names_;
  std::unordered_map<const Value*, std::string> value_names_;
  std::unordered_map<const Value*, std::uint64_t> marker_numbers_;
  std::unordered_map<std::string_view, std::vector<interop::PlacedTensor>> storage_tensors_;
};

} // namespace dscheckpoint::torch
