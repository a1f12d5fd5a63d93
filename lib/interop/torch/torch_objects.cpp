// StateWriter: the classes that the tree can hold, from the way in which each is pickled to the
// way in which the Python package encodes it.
#include "base/failure.hpp"
#include "interop/torch/torch_state.hpp"

#include <algorithm>
#include <array>
#include <numeric>

namespace dscheckpoint::torch {
namespace {

std::string class_name(const pickle::Value& object) {
  const std::string_view callee = object.callee();
  const bool wraps =
      callee == "copyreg._reconstructor" || callee.starts_with("torch._tensor._rebuild_from_type");
  const std::size_t count = object.part(pickle::Value::arguments).items.size();
  const std::size_t place = callee == "copyreg._reconstructor" ? 0 : 1;
  if (wraps && count > place) return printable(object.argument(place).bytes);
  if (callee.starts_with("torch._utils._rebuild_parameter") && count > 0) {
    return "Parameter of " + printable(object.argument(0).callee());
  }
  return callee.empty() ? "value made by another object" : printable(callee);
}

std::string factory_name(const pickle::Value& arguments) {
  if (arguments.items.empty() || arguments.at(0).kind == pickle::Kind::none) return "None";
  const std::string_view factory = arguments.at(0).bytes;
  for (const std::string_view type :
       {"bool", "dict", "float", "int", "list", "set", "str", "tuple"}) {
    if (factory == text("builtins.{}", type)) return text("<class '{}'>", type);
  }
  refuse("it is a defaultdict of {}, which cannot be represented", quote(factory));
}

std::string device_text(const pickle::Value& device) {
  const std::string type(device.argument(0).string());
  const bool has_index = device.part(pickle::Value::arguments).items.size() > 1;
  return has_index ? text("{}:{}", type, device.argument(1).whole()) : type;
}

std::string path_text(const pickle::Value& parts) {
  std::string out;
  for (const pickle::Value* part : parts.items) {
    if (!out.empty() && !out.ends_with('/') && !out.ends_with('\\')) out += '/';
    out += part->string();
    check_limit("the length of a path", out.size(), limits::max_name_bytes);
  }
  return out;
}

// Protocol 5 gives an array as (buffer, dtype, shape, order), or with the order "K" as the shape in
// memory, followed by the axes to transpose it by.
interop::ArrayView buffer_layout(const pickle::Value& array) {
  const std::string_view order = array.argument(3).string();
  interop::ArrayView stored =
      interop::ArrayView::dense(1, array.argument(2).wholes(), order == "F");
  if (order == "C" || order == "F") return stored;
  const Shape axes = array.argument(4).wholes();
  Shape all_axes(stored.shape.size());
  std::iota(all_axes.begin(), all_axes.end(), 0U);
  if (!std::ranges::is_permutation(axes, all_axes)) {
    malformed("the order of an array's axes is no permutation");
  }
  interop::ArrayView view;
  for (const std::uint64_t axis : axes) {
    view.shape.push_back(stored.shape[axis]);
    view.strides.push_back(stored.strides[axis]);
  }
  return view;
}

// The state of a NumPy bit generator. NumPy 2 puts its seed sequence beside it.
const pickle::Value& bit_generator_state(const pickle::Value& generator) {
  const pickle::Value* state = &generator.part(pickle::Value::state);
  if (state->kind == pickle::Kind::none) state = &generator.argument(0).part(pickle::Value::state);
  if (state->is_sequence()) state = &state->at(0);
  const pickle::Value* name = state->find("bit_generator");
  constexpr std::array<std::string_view, 5> own{"MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"};
  if (name == nullptr || std::ranges::find(own, name->bytes) == own.end()) {
    refuse("its bit generator is not one of NumPy's");
  }
  return *state;
}

// The members of that seed sequence, which spawn() draws on. Null if the pickle has none.
const pickle::Value* seed_sequence(const pickle::Value& generator) {
  if (generator.part(pickle::Value::state).kind != pickle::Kind::none) return nullptr;
  const pickle::Value& state = generator.argument(0).part(pickle::Value::state);
  if (!state.is_sequence() || !state.at(1).callee().ends_with("_unpickle_SeedSequence")) {
    return nullptr;
  }
  const pickle::Value& members = state.at(1).part(pickle::Value::state);
  return members.kind == pickle::Kind::none ? &state.at(1).argument(2) : &members;
}

} // namespace

void StateWriter::write_class(std::string_view registered_name,
                              const std::function<void()>& write_content,
                              const std::function<void()>& write_extras) {
  spend(registered_name.size());
  tree_.begin_node("object");
  ++depth_;
  write_content();
  --depth_;
  tree_.key("class").string(registered_name);
  if (write_extras) {
    tree_.key("attributes");
    tree_.begin_items("dict");
    write_extras();
    tree_.end_items();
  }
  tree_.end_node();
}

std::string StateWriter::type_of(const Value& value) {
  switch (value.kind) {
  case pickle::Kind::object: return class_name(value);
  case pickle::Kind::global: return printable(value.bytes) + " itself";
  case pickle::Kind::persistent: return "torch.Storage";
  default: return "value that is malformed or nested too deep";
  }
}

void StateWriter::write_opaque(const Value& value, const std::string& type) {
  const std::string place = key_depth_ > 0 ? "a key" : name();
  spend(type.size() + 64);
  out_.note_opaque(place, type);
  write_class(state::opaque_class, [&] {
    tree_.begin_items("tuple").string(type);
    tree_.begin_items("dict");
    std::map<std::string, std::size_t> uses;
    for (const StorageUse& use :
         key_depth_ > 0 ? std::vector<StorageUse>() : survey(value, surveyed_)) {
      spend(place.size() + 2 * use.name.size());
      const std::size_t count = ++uses[use.name];
      tree_.string(count == 1 ? use.name : text("{}#{}", use.name, count));
      write_tensor(tensor_of(use), use.name.empty() ? place : state::child_name(place, use.name));
    }
    tree_.end_items().end_items();
  });
}

void StateWriter::write_object(const Value& object) {
  if (write_constant(object)) return;
  if (object.kind == pickle::Kind::global) {
    if (!is_dtype_name(object.bytes)) {
      refuse("it is {} itself, which cannot be represented", printable(object.bytes));
    }
    return write_class("torch.dtype", [&] { tree_.string(object.bytes); });
  }
  if (object.kind == pickle::Kind::object) spend(object.part(Value::arguments).items.size());
  if (const std::optional<Tensor> tensor = parse_tensor(object))
    return write_tensor(*tensor, name(), &object);
  if (!write_standard(object) && !write_collection(object) && !write_numpy(object) &&
      !write_generator(object) && !write_composite_tensor(object) && !write_instance(object)) {
    refuse("it is a {}, which cannot be represented", class_name(object));
  }
}

bool StateWriter::write_collection(const Value& object) {
  const std::string_view callee = object.callee();
  const Value& arguments = object.part(Value::arguments);
  const Value& state = object.part(Value::state);
  const Items assigned = object.part(Value::assigned).items;
  if (callee == "collections.OrderedDict" && arguments.items.empty()) {
    if (state.kind != pickle::Kind::none && state.kind != pickle::Kind::dict) return false;
    write_mapping("ordered_dict", assigned, state.items);
  } else if (callee == "collections.Counter" && arguments.at(0).kind == pickle::Kind::dict) {
    write_mapping("counter", arguments.at(0).items);
  } else if (callee == "builtins.set" || callee == "builtins.frozenset") {
    write_set(callee.substr(callee.find('.') + 1),
              arguments.items.empty() ? Items() : arguments.at(0).sequence());
  } else if (callee == "collections.defaultdict") {
    const std::string factory = factory_name(arguments);
    write_class(callee, [&] {
      tree_.begin_items("tuple").string(factory);
      write_mapping("dict", assigned);
      tree_.end_items();
    });
  } else if (callee == "collections.deque" &&
             (arguments.items.empty() || arguments.at(0).items.empty())) {
    write_class(callee, [&] {
      tree_.begin_items("tuple");
      write_list(object.part(Value::appended).items);
      write(arguments.items.size() > 1 ? arguments.at(1) : Value{});
      tree_.end_items();
    });
  } else if (callee == "argparse.Namespace" || callee == "types.SimpleNamespace") {
    if (state.kind != pickle::Kind::none && state.kind != pickle::Kind::dict) return false;
    write_class(callee == "argparse.Namespace" ? callee : "python.SimpleNamespace",
                [&] { write_mapping("dict", state.items); });
  } else {
    return false;
  }
  return true;
}

bool StateWriter::write_standard(const Value& object) {
  const std::string_view callee = object.callee();
  if (object.is_binary()) {
    write_bytes(object);
  } else if (object.kind == pickle::Kind::bytearray || callee == "builtins.bytearray") {
    refuse_as_key();
    write_class("builtins.bytearray", [&] {
      tree_.begin_items("tuple");
      write_bytes(object);
      tree_.end_items();
    });
  } else if (callee == "builtins.complex" || callee == "builtins.range" ||
             callee == "builtins.slice") {
    write_class(callee, [&] { write_tuple(object.part(Value::arguments).items); });
  } else if (callee == "pathlib.PosixPath" || callee == "pathlib.WindowsPath") {
    write_class("pathlib.Path", [&] { write_string(path_text(object.part(Value::arguments))); });
  } else if (callee == "_io.BytesIO") {
    const Value& state = object.part(Value::state); // (bytes, position, attributes)
    if (!state.at(0).is_binary() || !state.at(2).items.empty()) return false;
    const std::uint64_t position = state.at(1).whole();
    const auto write_position = [&] { tree_.string("tell").whole(position); };
    write_class(
        "io.BytesIO", [&] { write_bytes(state.at(0)); },
        position > 0 ? write_position : std::function<void()>());
  } else if (callee == "decimal.Decimal") {
    const std::string_view digits = object.argument(0).string();
    write_class("python.Decimal", [&] { write_string(digits); });
  } else if (callee == "datetime.timedelta") {
    write_class("python.timedelta", [&] { write_tuple(object.part(Value::arguments).items); });
  } else if (callee == "torch.Size") {
    write_class(callee, [&] { write_items(object.argument(0).sequence()); });
  } else if (callee == "torch.device") {
    write_class(callee, [&] { write_string(device_text(object)); });
  } else if (callee == "torch.torch_version.TorchVersion") {
    write_class("torch.version", [&] { write_string(object.argument(0).string()); });
  } else {
    return false;
  }
  return true;
}

void StateWriter::write_array(const Value& object, const Value& dtype, interop::ArrayView view,
                              const Value& bytes) {
  numpy::Type type = numpy::from_pickle(dtype);
  if (type.has_objects) refuse("it is an array of Python objects, which cannot be represented");
  spend(type.node.size() + 16 * view.shape.size());
  view.element_bytes = type.item_bytes;
  const auto add = [&] { return out_.add_array(name(), type, view, hold(bytes.binary())); };
  const std::string stored = store_once(object, add);
  // NumPy gives an array the machine's byte order when it sets its state.
  if (object.part(Value::state).kind != pickle::Kind::none) type.big_endian = false;
  out_.write_array_node(stored, type, view);
}

bool StateWriter::write_numpy(const Value& object) {
  const std::string_view callee = object.callee();
  if (callee == "numpy._core.multiarray._reconstruct") {
    if (object.argument(0).bytes != "numpy.ndarray") {
      refuse("it is a {}, which cannot be represented", printable(object.argument(0).bytes));
    }
    const Value& state = object.part(Value::state); // (version, shape, dtype, order, bytes)
    write_array(object, state.at(2),
                interop::ArrayView::dense(1, state.at(1).wholes(), state.at(3).flag()),
                state.at(4));
  } else if (callee == "numpy._core.numeric._frombuffer") {
    write_array(object, object.argument(1), buffer_layout(object), object.argument(0));
  } else if (callee == "numpy._core.multiarray.scalar" || callee == "numpy.dtype") {
    const bool is_scalar = callee != "numpy.dtype";
    const numpy::Type type = numpy::from_pickle(is_scalar ? object.argument(0) : object);
    if (type.has_objects) refuse("its dtype holds Python objects, which cannot be represented");
    std::string bytes = is_scalar ? object.argument(1).binary() : "";
    spend(type.node.size() + 2 * bytes.size());
    if (is_scalar) {
      if (bytes.size() < type.item_bytes) malformed("a scalar has too few bytes");
      bytes.resize(type.item_bytes);
      tree_.begin_node("numpy_scalar").string(hex_text(bytes)).key("dtype");
    } else {
      tree_.begin_node("numpy_dtype");
    }
    tree_.raw(type.node).end_object();
  } else {
    return false;
  }
  return true;
}

bool StateWriter::write_generator(const Value& object) {
  const std::string_view callee = object.callee();
  if (callee == "random.Random") {
    write_class(callee, [&] { write(object.part(Value::state)); });
  } else if (callee == "numpy.random._pickle.__randomstate_ctor") {
    const Value& bits = bit_generator_state(object);
    write_class("numpy.random.RandomState", [&] { write(bits); });
  } else if (callee == "numpy.random._pickle.__generator_ctor") {
    const Value& bits = bit_generator_state(object);
    const Value* members = seed_sequence(object);
    const auto write_seeds = [&] {
      constexpr std::array<std::pair<std::string_view, std::size_t>, 4> places{
          {{"entropy", 0}, {"spawn_key", 4}, {"pool_size", 3}, {"n_children_spawned", 1}}};
      tree_.string("seed_seq");
      tree_.begin_items("dict");
      for (const auto& [name, place] : places) {
        write_string(name);
        write(members->at(place));
      }
      tree_.end_items();
    };
    write_class(
        "numpy.random.Generator", [&] { write(bits); },
        members != nullptr ? write_seeds : std::function<void()>());
  } else if (callee == "torch._C.Generator") {
    const std::optional<Tensor> bits = parse_tensor(object.part(Value::state).at(2));
    if (!bits || bits->dtype != DType::u8) malformed("a generator's state is no tensor of bytes");
    write_class("torch.Generator", [&] {
      tree_.begin_items("tuple");
      write_string(device_text(object.argument(0)));
      tree_.text_node("blob", store(*bits, name()));
      tree_.end_items();
    });
  } else {
    return false;
  }
  return true;
}

} // namespace dscheckpoint::torch
