#include "interop/torch/torch_file.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"

#include <algorithm>
#include <array>

namespace dscheckpoint::torch {
namespace {

using pickle::Kind;
using pickle::Value;

struct TorchType {
  std::string_view name;
  std::string_view storage; // newer dtypes have no class of their own, and use UntypedStorage
  std::optional<DType> dtype;
  unsigned element_bytes;
};

constexpr std::array<TorchType, 27> torch_types{{
    {"torch.bool", "BoolStorage", DType::boolean, 1},
    {"torch.uint8", "ByteStorage", DType::u8, 1},
    {"torch.int8", "CharStorage", DType::i8, 1},
    {"torch.int16", "ShortStorage", DType::i16, 2},
    {"torch.int32", "IntStorage", DType::i32, 4},
    {"torch.int64", "LongStorage", DType::i64, 8},
    {"torch.float16", "HalfStorage", DType::f16, 2},
    {"torch.bfloat16", "BFloat16Storage", DType::bf16, 2},
    {"torch.float32", "FloatStorage", DType::f32, 4},
    {"torch.float64", "DoubleStorage", DType::f64, 8},
    {"torch.complex64", "ComplexFloatStorage", DType::c64, 8},
    {"torch.complex128", "ComplexDoubleStorage", DType::c128, 16},
    {"torch.complex32", "", DType::c32, 4},
    {"torch.uint16", "", DType::u16, 2},
    {"torch.uint32", "", DType::u32, 4},
    {"torch.uint64", "", DType::u64, 8},
    {"torch.float4_e2m1fn_x2", "", DType::f4, 1},
    {"torch.float8_e5m2", "", DType::f8_e5m2, 1},
    {"torch.float8_e4m3fn", "", DType::f8_e4m3, 1},
    {"torch.float8_e8m0fnu", "", DType::f8_e8m0, 1},
    {"torch.float8_e4m3fnuz", "", DType::f8_e4m3fnuz, 1},
    {"torch.float8_e5m2fnuz", "", DType::f8_e5m2fnuz, 1},
    {"torch.qint8", "QInt8Storage", std::nullopt, 1},
    {"torch.qint32", "QInt32Storage", std::nullopt, 4},
    {"torch.quint8", "QUInt8Storage", std::nullopt, 1},
    {"torch.quint4x2", "QUInt4x2Storage", std::nullopt, 1},
    {"torch.quint2x4", "QUInt2x4Storage", std::nullopt, 1},
}};

// The arguments are (storage, offset, shape, strides, requires_grad, hooks[, dtype][, flags]).
std::optional<Tensor> parse_plain_tensor(const Value& value) {
  const std::string_view callee = value.callee();
  const bool names_dtype = callee == "torch._utils._rebuild_tensor_v3";
  if (!names_dtype && callee != "torch._utils._rebuild_tensor_v2" &&
      callee != "torch._utils._rebuild_tensor") {
    return std::nullopt;
  }
  if (value.argument(0).kind != Kind::persistent) {
    refuse("its storage lies inside the pickle, as torch.save never puts it");
  }
  Tensor tensor{parse_storage(*value.argument(0).items.front())};
  const auto type = names_dtype
                        ? std::ranges::find(torch_types, value.argument(6).bytes, &TorchType::name)
                        : torch_types.end();
  if (names_dtype ? type == torch_types.end() || !type->dtype : !tensor.storage.dtype) {
    refuse("tensors of {} are not supported",
           quote(names_dtype ? value.argument(6).bytes : tensor.storage.type));
  }
  tensor.dtype = names_dtype ? *type->dtype : *tensor.storage.dtype;
  tensor.view = {names_dtype ? type->element_bytes : tensor.storage.element_bytes,
                 value.argument(2).wholes(), value.argument(3).wholes(),
                 value.argument(1).whole() + tensor.storage.view_offset};
  const std::size_t count = value.part(Value::arguments).items.size();
  tensor.requires_grad = count > 4 && value.argument(4).flag();
  const std::size_t flags_index = names_dtype ? 7 : 6;
  if (count > flags_index && value.argument(flags_index).kind != Kind::none) {
    const Value& flags = value.argument(flags_index);
    if (flags.items.size() > 16) refuse("it has flags that are unknown");
    const Value* conjugate = flags.find("conj");
    const Value* negate = flags.find("neg");
    tensor.conjugate = conjugate != nullptr && conjugate->flag();
    tensor.negate = negate != nullptr && negate->flag();
  }
  return tensor;
}

// The arguments are (storage, offset, shape, strides, quantizer, requires_grad, hooks).
Tensor parse_quantized_integers(const Value& call) {
  if (call.argument(0).kind != Kind::persistent) malformed("a tensor has no storage");
  Tensor tensor{parse_storage(*call.argument(0).items.front())};
  const std::string_view type = tensor.storage.type;
  if (type != "QInt8Storage" && type != "QUInt8Storage" && type != "QInt32Storage") {
    refuse("tensors of {} are not supported", quote(type));
  }
  tensor.dtype = type == "QInt8Storage"    ? DType::i8
                 : type == "QUInt8Storage" ? DType::u8
                                           : DType::i32;
  tensor.view = {tensor.storage.element_bytes, call.argument(2).wholes(), call.argument(3).wholes(),
                 call.argument(1).whole()};
  return tensor;
}

// XLA and similar devices have no storage: (copy on the CPU, dtype, device, requires_grad).
std::optional<Tensor> parse_device_copy(const Value& call) {
  std::optional<Tensor> tensor = parse_plain_tensor(call.argument(0));
  if (!tensor || tensor->dtype != dtype_named(call.argument(1).bytes)) return std::nullopt;
  tensor->storage.device = call.argument(2).string();
  tensor->requires_grad = call.argument(3).flag();
  return tensor;
}

const Value* unless_empty(const Value& state) {
  return state.kind == Kind::none || (state.kind == Kind::dict && state.items.empty()) ? nullptr
                                                                                       : &state;
}

// Before torch 1.0: the arguments (data, requires_grad), or a state (data, grad, hooks, the same).
std::optional<Tensor> parse_old_parameter(const Value& value) {
  const bool has_state = value.part(Value::state).is_sequence();
  const Value& parts = value.part(has_state ? Value::state : Value::arguments);
  if (parts.items.empty()) return std::nullopt;
  std::optional<Tensor> tensor = parse_plain_tensor(parts.at(0));
  if (!tensor) return std::nullopt;
  const std::size_t flag = has_state ? 3 : 1;
  tensor->parameter = true;
  tensor->requires_grad = parts.items.size() <= flag || parts.at(flag).flag();
  return tensor;
}

class Survey {
public:
  explicit Survey(std::unordered_set<const Value*>& visited) : visited_(visited) {}

  std::vector<StorageUse> run(const Value& root) {
    visit(root, 0);
    return std::move(uses_);
  }

private:
  void add(const Value& value, std::string_view key, std::uint64_t reach_bytes) {
    constexpr std::size_t max_names_bytes = std::size_t{256} << 20;
    check_limit("the tensor count", uses_.size() + 1, limits::max_tensors);
    std::string name;
    for (const Value* step : path_) {
      const std::string part = pickle::key_text(*step);
      // So the tensors of a pickled module have the names of its state_dict.
      if (part == "_modules" || part == "_parameters" || part == "_buffers") continue;
      name += (name.empty() ? "" : ".") + part;
      check_limit("the length of a tensor's name", name.size(), limits::max_name_bytes);
    }
    check_limit("the length of all tensor names", names_bytes_ += name.size(), max_names_bytes);
    uses_.push_back({std::move(name), key, reach_bytes, &value});
  }

  bool add_if_tensor(const Value& value, unsigned depth) {
    std::optional<Tensor> tensor;
    try {
      tensor = parse_tensor(value);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::usage) throw; // else its storages are found inside it
    }
    if (tensor) add(value, tensor->storage.key, tensor->view.reach_bytes());
    if (tensor && tensor->attributes != nullptr) {
      visit_at({Kind::string, 0, "__dict__"}, *tensor->attributes, depth);
    }
    return tensor.has_value();
  }

  void visit_at(const Value& key, const Value& value, unsigned depth) {
    path_.push_back(&key);
    visit(value, depth + 1);
    path_.pop_back();
  }

  // Arguments and states are tuples whose positions would mean nothing in a name.
  void visit_unnamed(const Value& value, unsigned depth) {
    if (value.kind != Kind::tuple) return visit(value, depth + 1);
    if (depth > deepest || !visited_.insert(&value).second) return;
    for (const Value* item : value.items) visit_unnamed(*item, depth + 1);
  }

  void visit(const Value& value, unsigned depth) {
    if (value.items.empty() || depth > deepest) return;
    if (value.kind == Kind::persistent) {
      return add(value, parse_storage(*value.items.front()).key, 0);
    }
    if (visited_.contains(&value) || add_if_tensor(value, depth)) return;
    visited_.insert(&value);
    const std::vector<Value*>& items = value.items;
    for (std::size_t i = 0; i < items.size(); ++i) {
      if (value.kind == Kind::object) {
        if (items[i] != nullptr) visit_unnamed(*items[i], depth);
      } else if (value.kind != Kind::dict) {
        visit_at({Kind::integer, static_cast<std::int64_t>(i)}, *items[i], depth);
      } else if (i % 2 == 1) {
        visit_at(*items[i - 1], *items[i], depth);
      }
    }
  }

  static constexpr unsigned deepest = 200;
  std::vector<const Value*> path_;
  std::unordered_set<const Value*>& visited_;
  std::vector<StorageUse> uses_;
  std::size_t names_bytes_ = 0;
};

} // namespace

Records::Records(const std::vector<zip::Entry>& entries) {
  if (entries.empty()) return;
  const std::string_view first = entries.front().name;
  const std::string_view folder = first.substr(0, first.find('/') + 1);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const std::string_view name = entries[i].name;
    if (name.starts_with(folder)) indices_.emplace(name.substr(folder.size()), i);
  }
}

std::optional<std::size_t> Records::find(std::string_view name) const {
  const auto found = indices_.find(name);
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

std::size_t Records::storage(std::string_view key) const {
  const std::string name = text("data/{}", key);
  const std::optional<std::size_t> index = find(name);
  if (!index) malformed("the entry {} is missing", quote(name));
  return *index;
}

bool has_crcs(const std::vector<zip::Entry>& entries) {
  return std::ranges::any_of(entries, [](const zip::Entry& entry) { return entry.crc != 0; });
}

// ("storage", class, key, device, element count), and in the old format one more item.
Storage parse_storage(const Value& persistent_id) {
  if (!persistent_id.is_sequence() || persistent_id.items.size() < 5 ||
      persistent_id.at(0).bytes != "storage" || persistent_id.at(1).kind != Kind::global) {
    refuse("the pickle refers to something outside it that is not a storage");
  }
  const std::string_view name = persistent_id.at(1).bytes;
  Storage storage{persistent_id.at(2).string(), persistent_id.at(3).string(),
                  name.substr(name.rfind('.') + 1)};
  constexpr std::size_t longest_label = 256;
  check_limit("the length of a storage's key", storage.key.size(), longest_label);
  check_limit("the length of a device's name", storage.device.size(), longest_label);
  const std::string_view wanted =
      storage.type.ends_with("UntypedStorage") ? "ByteStorage" : storage.type;
  const auto type = std::ranges::find(torch_types, wanted, &TorchType::storage);
  if (type == torch_types.end() || wanted.empty()) refuse("{} is not supported", quote(name));
  storage.dtype = type->dtype;
  storage.element_bytes = type->element_bytes;
  const std::uint64_t count = persistent_id.at(4).whole();
  if (count > limits::max_total_bytes / type->element_bytes)
    malformed("a storage's size overflows");
  storage.size_bytes = count * type->element_bytes;
  if (persistent_id.items.size() > 5 && persistent_id.at(5).is_sequence()) {
    storage.view_offset = persistent_id.at(5).at(1).whole(); // (key, offset, element count)
  }
  return storage;
}

void check_storage_size(std::string_view key, std::uint64_t needed_bytes,
                        std::uint64_t size_bytes) {
  if (needed_bytes > size_bytes) {
    malformed("the storage {} has {} bytes, and {} are needed", quote(key), size_bytes,
              needed_bytes);
  }
}

std::optional<Unwrapped> unwrap_tensor(const Value& value) {
  Unwrapped tensor;
  const Value* inner = &value;
  if (value.callee().starts_with("torch._utils._rebuild_parameter")) {
    // (data, requires_grad, hooks[, state])
    inner = &value.argument(0);
    tensor.parameter_requires_grad = value.argument(1).flag();
    if (value.callee().ends_with("_with_state")) tensor.state = unless_empty(value.argument(3));
  }
  if (inner->callee().starts_with("torch._tensor._rebuild_from_type")) {
    // (function, class, arguments, state)
    if (inner->argument(2).kind != Kind::tuple) malformed("a tensor has no arguments");
    const std::vector<Value*>& parts = inner->part(Value::arguments).items;
    tensor.call = {Kind::object, 0, {}, {parts[0], parts[2], nullptr, nullptr, nullptr}};
    if (parts[1]->bytes != "torch.Tensor") tensor.class_name = parts[1]->bytes;
    if (tensor.state == nullptr) tensor.state = unless_empty(inner->argument(3));
  } else if (inner->kind == Kind::object) {
    tensor.call = *inner;
  }
  if (!tensor.call.callee().starts_with("torch._utils._rebuild_")) return std::nullopt;
  return tensor;
}

std::optional<Tensor> parse_dense_call(const Value& call) {
  if (call.callee() == "torch._utils._rebuild_qtensor") return parse_quantized_integers(call);
  if (call.callee() == "torch._utils._rebuild_device_tensor_from_cpu_tensor") {
    return parse_device_copy(call);
  }
  return parse_plain_tensor(call);
}

std::optional<Tensor> parse_tensor(const Value& value) {
  if (value.callee() == "torch.nn.parameter.Parameter") return parse_old_parameter(value);
  const std::optional<Unwrapped> parts = unwrap_tensor(value);
  if (!parts || !parts->class_name.empty() || parts->call.callee().ends_with("_qtensor")) {
    return std::nullopt;
  }
  std::optional<Tensor> tensor = parse_dense_call(parts->call);
  if (!tensor) return std::nullopt;
  tensor->parameter = parts->parameter_requires_grad.has_value();
  tensor->requires_grad = parts->parameter_requires_grad.value_or(tensor->requires_grad);
  if (parts->state != nullptr && parts->state->kind != Kind::dict) {
    refuse("its attributes are no dictionary");
  }
  tensor->attributes = parts->state;
  return tensor;
}

bool is_dtype_name(std::string_view global) {
  // torch.int1 to torch.uint7 have no tensors of their own. torchao describes packed ones by them.
  const bool is_narrow = !global.empty() && global.back() >= '1' && global.back() <= '7' &&
                         (global.substr(0, global.size() - 1) == "torch.int" ||
                          global.substr(0, global.size() - 1) == "torch.uint");
  return is_narrow || std::ranges::find(torch_types, global, &TorchType::name) != torch_types.end();
}

std::optional<DType> dtype_named(std::string_view global) {
  const auto type = std::ranges::find(torch_types, global, &TorchType::name);
  return type == torch_types.end() ? std::nullopt : type->dtype;
}

std::optional<TypeNames> names_of(DType dtype) {
  const auto type = std::ranges::find(torch_types, dtype, &TorchType::dtype);
  return type == torch_types.end() ? std::nullopt
                                   : std::optional(TypeNames{type->name, type->storage});
}

const std::vector<Value*>* dictionary_items(const Value& value) {
  if (value.callee() == "collections.OrderedDict") return &value.part(Value::assigned).items;
  return value.kind == Kind::dict ? &value.items : nullptr;
}

std::vector<StorageUse> survey(const Value& root, std::unordered_set<const Value*>& visited) {
  return Survey(visited).run(root);
}

std::vector<StorageUse> survey(const Value& root) {
  std::unordered_set<const Value*> visited;
  std::vector<StorageUse> uses = survey(root, visited);
  for (StorageUse& use : uses) {
    if (use.name.empty()) use.name = "value";
  }
  return uses;
}

Tensor tensor_of(const StorageUse& use) {
  if (use.value->kind != Kind::persistent) return parse_tensor(*use.value).value();
  const Storage storage = parse_storage(*use.value->items.front());
  const std::uint64_t element_bytes = storage.dtype ? storage.element_bytes : 1;
  return {storage,
          storage.dtype.value_or(DType::u8),
          {element_bytes, {storage.size_bytes / element_bytes}, {1}}};
}

} // namespace dscheckpoint::torch
