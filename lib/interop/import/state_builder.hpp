// Gathers the tensors of converted files, and the state tree that docs/python.md defines.
#pragma once

#include "format/json.hpp"
#include "interop/import/array_view.hpp"
#include "interop/numpy/numpy_type.hpp"

#include <unordered_map>

namespace dscheckpoint::interop {

// "model" and "bias" make "model.bias".
std::string child_name(std::string_view parent, std::string_view key);

std::string hex_text(std::string_view bytes);

class StateBuilder {
public:
  // The tensors that `contents` already has keep their names.
  explicit StateBuilder(Contents& contents, const SlabCache::Settings& settings = {});

  json::Writer tree; // takes exactly one node
  const Poll poll;
  const std::shared_ptr<SlabCache> slabs;

  // Each returns the name given, which is `wanted` unless that is empty or taken.
  std::string add_tensor(const std::string& wanted, DType dtype, Shape shape, const Region& bytes);
  std::string add_alias(const std::string& wanted, const std::string& target);
  std::string add_array(const std::string& wanted, const numpy::Type& type, Shape shape,
                        bool fortran_order, const Region& bytes);

  void write_array_node(const std::string& name, const numpy::Type& type);
  void finish(); // sets the state of the contents

private:
  std::string claim_name(const std::string& wanted);

  Contents& contents_;
  std::unordered_map<std::string, std::uint64_t> names_; // how often each was wanted
};

} // namespace dscheckpoint::interop
