#include "interop/import/state_builder.hpp"

#include "base/failure.hpp"

namespace dscheckpoint::interop {

StateBuilder::StateBuilder(Contents& contents, const SlabCache::Settings& settings)
    : poll(settings.poll), slabs(std::make_shared<SlabCache>(settings)), contents_(contents) {
  for (const TensorData& tensor : contents.tensors) names_.emplace(tensor.name, 1);
  tree.begin_node(state::tree_key);
}

std::string StateBuilder::claim_name(const std::string& wanted) {
  check_limit("the tensor count", names_.size() + 1, limits::max_tensors);
  check_limit("the length of a tensor's name", wanted.size(), limits::max_name_bytes);
  std::string name = wanted.empty() ? "value" : wanted;
  std::uint64_t& uses = names_[name];
  if (++uses == 1) return name;
  while (!names_.emplace(name = text("{}#{}", wanted, uses), 1).second) ++uses;
  return name;
}

std::string StateBuilder::add_tensor(const std::string& wanted, DType dtype, Shape shape,
                                     const Region& bytes) {
  contents_.tensors.push_back({claim_name(wanted), dtype, std::move(shape), bytes.data()});
  return contents_.tensors.back().name;
}

std::string StateBuilder::add_alias(const std::string& wanted, const std::string& target) {
  contents_.aliases.push_back({claim_name(wanted), target});
  return contents_.aliases.back().name;
}

std::string StateBuilder::add_array(const std::string& wanted, const numpy::Type& type,
                                    const ArrayView& view, const Region& bytes) {
  Shape shape = view.shape;
  if (type.has_objects) refuse("it is an array of Python objects, which cannot be represented");
  const std::uint64_t size = numpy::array_bytes(type, shape);
  if (bytes.size_bytes != size) {
    malformed("an array of the shape {} has {} bytes, not {}", shape_text(shape), bytes.size_bytes,
              size);
  }
  const DType dtype = type.stored.value_or(DType::u8);
  const Region rows = row_major(bytes, view, slabs);
  if (!type.stored) shape.push_back(type.item_bytes);
  return add_tensor(wanted, dtype, std::move(shape), recoded(rows, {dtype, type.big_endian}));
}

void StateBuilder::write_array_node(const std::string& name, const numpy::Type& type,
                                    const ArrayView& view) {
  tree.begin_node("array").string(name);
  if (!type.stored || type.big_endian) tree.key("dtype").raw(type.node);
  write_strides(view);
  tree.end_node();
}

void StateBuilder::write_strides(const ArrayView& view) {
  if (const Shape strides = view.recorded_strides(); !strides.empty()) {
    tree.key("strides").wholes(strides);
  }
}

void StateBuilder::note_opaque(const std::string& place, const std::string& type) {
  constexpr std::uint64_t most_named = 8;
  if (++opaque_count_ > most_named + 1) return;
  if (opaque_count_ > 1) opaque_names_ += ", ";
  opaque_names_ += opaque_count_ > most_named
                       ? "..."
                       : text("{} at {}", type, place.empty() ? "the top" : quote(place));
}

std::string StateBuilder::opaque_warning() const {
  if (opaque_count_ == 0) return {};
  return text("{} left opaque, but for any tensors inside: {}", counted(opaque_count_, "value"),
              opaque_names_);
}

void StateBuilder::finish() { contents_.state = shared.finish(tree.end_node().take()); }

} // namespace dscheckpoint::interop
