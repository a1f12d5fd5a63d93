// StatePickler: the walk, plain values and tensors.
#include "interop/torch/state_pickler.hpp"

#include "base/failure.hpp"
#include "checkpoint/derive/computing.hpp"
#include "format/state/plain_values.hpp"
#include "interop/torch/torch_file.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

namespace dscheckpoint::torch {
namespace {

bool is_set(const std::optional<json::Value>& flag) { return flag && flag->boolean(); }

Shape wholes_in(const json::Value& list) {
  Shape values;
  for (const json::Value& each : list.elements()) values.push_back(each.whole());
  return values;
}

// torch counts pairs of F4, where the format counts each.
Shape torch_shape(const DerivedTensor& tensor) {
  Shape shape = tensor.shape;
  if (tensor.dtype != DType::f4) return shape;
  if (shape.empty() || shape.back() % 2 != 0) refuse("torch holds F4 only in pairs");
  shape.back() /= 2;
  return shape;
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<std::uint64_t>(shape[axis], 1);
  }
  return strides;
}

// The axes from the outermost in memory to the innermost. Empty if that is row-major order.
std::vector<std::size_t> memory_order(const Shape& shape, const Shape& strides) {
  if (strides.size() != shape.size()) malformed("its strides do not fit its shape");
  if (std::ranges::count(shape, 0U) > 0) return {};
  std::vector<std::size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0U);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t axis) { return strides[axis]; });
  std::vector<std::size_t> long_axes;
  for (std::uint64_t step = 1, left = order.size(); left-- > 0; step *= shape[order[left]]) {
    if (shape[order[left]] == 1) continue;
    if (strides[order[left]] != step) malformed("its strides are not dense");
    long_axes.push_back(order[left]);
  }
  return std::ranges::is_sorted(long_axes, std::greater()) ? std::vector<std::size_t>() : order;
}

TypeNames type_names(DType dtype) {
  const std::optional<TypeNames> names = names_of(dtype);
  if (!names) refuse("torch has no {}", to_string(dtype));
  return *names;
}

std::string_view rebuilder_of(DType dtype) {
  return type_names(dtype).storage.empty() ? "torch._utils._rebuild_tensor_v3"
                                           : "torch._utils._rebuild_tensor_v2";
}

} // namespace

PickleSource::PickleSource(aio::Context& own_context, const checkpoint::Derivation& derivation)
    : context(own_context), tree(derivation.state) {
  for (const DerivedTensor& tensor : derivation.tensors) tensors.emplace(tensor.name, &tensor);
}

Pickled StatePickler::run() {
  amending([&] { write(root_); },
           [&](Fault& fault) {
             if (!fault.path.empty()) return;
             std::string name;
             for (const std::string& key : path_) name = state::child_name(name, key);
             fault.cause = text("{} cannot go into a torch file: {}",
                                name.empty() ? "the state" : quote(name), fault.cause);
             if (fault.kind != ErrorKind::usage || !fault.advice.empty()) return;
             fault.advice =
                 "Select the other values, or load the state in Python and call torch.save";
           });
  return {out_.finish(), std::move(storages_)};
}

void StatePickler::write(const Node& node) {
  const std::string_view tag = state::tag_of(node);
  std::string identity;
  if (tag == "tensor") { // tied tensors are one object, unless the tree tells them apart
    const DerivedTensor& tensor = tensor_named(node.at(tag).string());
    identity =
        text("{} {}", static_cast<const void*>(tensor.recipe.get()), to_string(tensor.dtype));
    for (const char* key : {"instance", "parameter", "requires_grad", "strides", "device"}) {
      const std::optional<Node> value = source_.tree.tensor_member(node, key);
      identity += " " + (value ? json::Writer().copy(*value).take() : "");
    }
  } else if (const std::optional<std::size_t> number = source_.tree.shared_number(node)) {
    // Other ranks may have added different keys to two dictionaries that one rank shares.
    identity = text("{} {}", *number, node.node()->value);
  }
  if (const auto memo = memos_.find(identity); memo != memos_.end())
    return void(out_.recall(memo->second));
  write_unshared(node);
  if (!identity.empty()) memos_[identity] = out_.remember();
}

void StatePickler::write_unshared(const Node& node) {
  switch (node.type()) {
  case json::Type::null: out_.none(); break;
  case json::Type::boolean: out_.boolean(node.boolean()); break;
  case json::Type::whole: out_.whole(node.whole()); break;
  case json::Type::string: out_.string(node.string()); break;
  case json::Type::number: {
    const std::string_view digits = node.number();
    std::int64_t integer = 0;
    double real = 0;
    const bool is_real = digits.find_first_of(".eE") != digits.npos;
    const auto parsed =
        is_real ? parse_real(digits, real)
                : std::from_chars(digits.data(), digits.data() + digits.size(), integer);
    if (parsed.ec != std::errc()) malformed("the number {} is out of range", quote(digits));
    is_real ? out_.real(real) : out_.integer(integer);
    break;
  }
  case json::Type::array:
    out_.empty_list().mark();
    write_items(node);
    out_.append();
    break;
  case json::Type::object:
    write_tagged(node, state::tag_of(node), node.at(state::tag_of(node)));
    break;
  }
}

void StatePickler::write_tagged(const Node& node, std::string_view tag, const Node& content) {
  if (tag == "tensor" || (tag == "array" && node.find("jax"))) return write_tensor(node);
  if (tag == "array" || tag == "numpy_scalar" || tag == "numpy_dtype") return write_array(node);
  if (tag == "object") return write_object(node);
  if (state::is_mapping_tag(tag)) return write_mapping(node, tag);
  if (tag == "per_rank") {
    const Node own = state::without_lone_rank(node);
    if (own.node() == node.node()) refuse("it is a PerRank, with a value for each rank");
    write(own);
  } else if (tag == "tuple") {
    out_.mark();
    write_items(node);
    out_.tuple();
  } else if (tag == "set" || tag == "frozenset") {
    out_.begin_call(text("builtins.{}", tag));
    write_unshared(content);
    out_.end_call();
  } else if (tag == "int") {
    out_.long_integer(content.string());
  } else if (tag == "float") {
    std::uint64_t bits = 0;
    for (const unsigned char byte : from_hex_text(content.string())) bits = bits << 8U | byte;
    out_.real(std::bit_cast<double>(bits));
  } else if (tag == "str") {
    out_.string(from_hex_text(content.string()));
  } else if (tag == "bytes" || tag == "blob") {
    out_.bytes(held(node));
  } else {
    refuse("this release does not know values of the kind {}", quote(tag));
  }
}

void StatePickler::write_at(std::string key, const Node& node) {
  path_.push_back(std::move(key));
  write(node);
  path_.pop_back();
}

void StatePickler::write_items(const Node& node) {
  for (std::size_t index = 0; const Node& item : state::items_of(node)) {
    write_at(std::to_string(index++), item);
  }
}

void StatePickler::write_entries(const Node& node) {
  for (const auto& [name, key, value] : state::entries_in(node.at(state::tag_of(node)))) {
    key ? write(*key) : void(out_.string(name.value_or("")));
    write_at(key ? state::key_text(*key) : std::string(name.value_or("")), value);
  }
}

void StatePickler::write_dict(const Node& node) {
  out_.empty_dict().mark();
  write_entries(node);
  out_.set_items();
}

void StatePickler::write_mapping(const Node& node, std::string_view tag) {
  if (node.find("static")) refuse("it is a pytree with static fields");
  if (tag == "dict") return write_dict(node);
  if (tag == "counter") {
    out_.begin_call("collections.Counter");
    write_dict(node);
    out_.end_call();
  } else {
    out_.begin_call("collections.OrderedDict").end_call().mark();
    write_entries(node);
    out_.set_items();
  }
  const std::optional<Node> metadata = node.find("metadata");
  const std::optional<Node> attributes = attributes_of(node);
  if (!metadata && !attributes) return;
  out_.empty_dict().mark();
  if (metadata) {
    out_.string("_metadata");
    write(*metadata);
  }
  if (attributes) write_entries(*attributes);
  out_.set_items().build();
}

// Those of the lowest rank, as a load takes them. None if there are none.
std::optional<json::Value> StatePickler::attributes_of(const Node& node) {
  std::optional<Node> found = state::tag_of(node) == "tensor"
                                  ? source_.tree.tensor_member(node, "attributes")
                                  : node.find("attributes");
  if (found && state::tag_of(*found) == "per_rank") {
    const std::vector<json::Member> ranks = found->at("per_rank").at(state::union_key).members();
    if (ranks.empty()) return std::nullopt;
    found = std::ranges::min(ranks, {}, [](const json::Member& rank) {
              return std::pair(rank.key.size(), rank.key);
            }).value;
  }
  if (found && found->find("partial")) refuse("some of its attributes were not saved");
  return found && !state::entries_in(found->at("dict")).empty() ? found : std::nullopt;
}

const DerivedTensor& StatePickler::tensor_named(std::string_view name) {
  const auto found = source_.tensors.find(name);
  if (found == source_.tensors.end())
    malformed("the state tree names {}, which is no tensor", quote(name));
  return *found->second;
}

std::string StatePickler::held(const Node& node) {
  constexpr std::uint64_t most_held_bytes = std::uint64_t{64} << 20;
  const std::string_view tag = state::tag_of(node);
  if (tag == "bytes") return from_base64(node.at(tag).string());
  const DerivedTensor& tensor = tensor_named(node.at(tag).string());
  if ((source_.held_bytes += tensor.size_bytes()) > most_held_bytes) {
    throw Error(Fault{.cause = text("NumPy arrays and bytes lie in its pickle, which is not "
                                    "streamed, and they may take at most {}",
                                    human_size(most_held_bytes)),
                      .advice = "Select the other values, or write a .safetensors or .npz file"});
  }
  return checkpoint::compute_whole(source_.context, tensor);
}

void StatePickler::write_tensor(const Node& node) {
  const std::string_view rebuilder =
      rebuilder_of(tensor_named(node.at(state::tag_of(node)).string()).dtype);
  const bool requires_grad = is_set(node.find("requires_grad"));
  const std::optional<Node> attributes = attributes_of(node);
  if (is_set(node.find("parameter"))) {
    out_.begin_call(attributes ? "torch._utils._rebuild_parameter_with_state"
                               : "torch._utils._rebuild_parameter");
    out_.begin_call(rebuilder);
    write_tensor_arguments(node, false);
    out_.end_call().boolean(requires_grad).begin_call("collections.OrderedDict").end_call();
  } else if (attributes) {
    out_.begin_call("torch._tensor._rebuild_from_type_v2")
        .global(rebuilder)
        .global("torch.Tensor")
        .mark();
    write_tensor_arguments(node, requires_grad);
    out_.tuple();
  } else {
    out_.begin_call(rebuilder);
    write_tensor_arguments(node, requires_grad);
  }
  if (attributes) write_dict(*attributes);
  out_.end_call();
}

void StatePickler::write_tensor_arguments(const Node& node, bool requires_grad) {
  const DerivedTensor& tensor = tensor_named(node.at(state::tag_of(node)).string());
  const Shape shape = torch_shape(tensor);
  const std::optional<Node> device = node.find("device");
  const std::optional<Node> recorded = source_.tree.tensor_member(node, "strides");
  const std::optional<Node> view = source_.tree.tensor_member(node, "view");
  const bool can_turn = tensor.dtype != DType::f4;
  const DerivedTensor* base = &tensor;
  Shape strides = recorded && can_turn ? wholes_in(*recorded) : row_major_strides(shape);
  Shape base_strides = strides;
  std::uint64_t offset = 0;
  // The tensors of one storage must have one dtype.
  if (view && can_turn && own_tensors_.contains(view->at("of").string()) &&
      tensor_named(view->at("of").string()).dtype == tensor.dtype) {
    base = &tensor_named(view->at("of").string());
    strides = wholes_in(view->at("strides"));
    base_strides = wholes_in(view->at("of_strides"));
    offset = view->at("offset").whole() * 8 / element_bits(tensor.dtype);
  }
  write_storage(*base, base_strides, device ? device->string() : "cpu");
  out_.whole(offset).wholes(shape).wholes(strides).boolean(requires_grad);
  out_.begin_call("collections.OrderedDict").end_call();
  if (type_names(tensor.dtype).storage.empty()) out_.global(type_names(tensor.dtype).dtype);
}

void StatePickler::write_storage(const DerivedTensor& tensor, const Shape& strides,
                                 std::string_view device) {
  DerivedTensor stored = tensor;
  stored.axis_order = memory_order(torch_shape(tensor), strides);
  const std::string identity =
      text("{} {} {} {}", static_cast<const void*>(tensor.recipe.get()), to_string(tensor.dtype),
           shape_text(Shape(stored.axis_order.begin(), stored.axis_order.end())), device);
  const auto [key, is_new] = storage_keys_.try_emplace(identity, storages_.size());
  if (is_new) storages_.emplace_back(std::move(stored));
  write_storage_id(key->second, tensor.dtype, tensor.size_bytes(), device);
}

void StatePickler::write_storage_id(std::size_t key, DType dtype, std::uint64_t size_bytes,
                                    std::string_view device) {
  const std::string_view type = type_names(dtype).storage;
  out_.mark().string("storage");
  type.empty() ? out_.global("torch.storage.UntypedStorage") : out_.global("torch", type);
  out_.string(std::to_string(key)).string(device);
  out_.whole(type.empty() ? size_bytes : size_bytes * 8 / element_bits(dtype))
      .tuple()
      .persistent_id();
}

} // namespace dscheckpoint::torch
