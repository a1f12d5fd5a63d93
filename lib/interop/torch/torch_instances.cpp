// StateWriter: the values that need a class or a function of torch to be rebuilt. These are sparse
// and quantised tensors, tensor subclasses, enums and instances of torch's safe globals.
//
// The tree only names the class, beside the values that the pickle gives it. The Python package's
// _loading/pickled.py rebuilds such a record, and only with a class that the loading process has
// allowed.
#include "base/failure.hpp"
#include "interop/torch/torch_state.hpp"

#include <algorithm>
#include <array>

namespace dscheckpoint::torch {
namespace {

// The name of the layout in `_get_layout(name)`, such as "torch.strided". Empty for anything else.
std::string_view layout_name(const pickle::Value& value) {
  return value.callee() == "torch.serialization._get_layout" ? value.argument(0).string() : "";
}

// Python 3.11.0 to 3.11.4 pickle an enum's member as getattr(class, name).
bool is_member_lookup(const pickle::Value& object) {
  return object.callee() == "builtins.getattr" && object.argument(0).kind == pickle::Kind::global;
}

// A pickle does not say what kind of class it calls. An enum's member is Class(value) with no
// state.
bool looks_like_enum(const pickle::Value& object, std::string_view class_name) {
  const std::string_view last_name = class_name.substr(class_name.rfind('.') + 1);
  if (last_name.empty() || last_name.front() < 'A' || last_name.front() > 'Z') return false;
  if (is_member_lookup(object)) return true;
  const std::vector<pickle::Value*>& arguments = object.part(pickle::Value::arguments).items;
  return object.number == pickle::Value::called && arguments.size() == 1 &&
         object.part(pickle::Value::state).kind == pickle::Kind::none &&
         (arguments[0]->kind == pickle::Kind::tuple || arguments[0]->items.empty());
}

} // namespace

bool StateWriter::can_rebuild(std::string_view class_name, bool is_likely) const {
  if (file_.is_script || class_name.empty() || !is_utf8(class_name)) return false;
  if (out_.unknown.knows_class) return out_.unknown.knows_class(class_name);
  return is_likely || subclass_depth_ > 0;
}

// A record is an object node whose content is a dictionary of fields.
void StateWriter::begin_record() {
  spend(256);
  ++depth_;
  tree_.begin_node("object").begin_items("dict");
}

void StateWriter::end_record(std::string_view registered_name, bool is_tensor) {
  --depth_;
  tree_.end_items().key("class").string(registered_name);
  if (is_tensor) tree_.key("kind").string("tensor");
  tree_.end_node();
}

void StateWriter::write_field(std::string_view key, const Value& value) {
  tree_.string(key);
  write_at(indices_.emplace_back(Value{pickle::Kind::string, 0, key}), value);
  indices_.pop_back();
}

void StateWriter::write_outer_traits(const Unwrapped& tensor, const Shape& shape,
                                     bool requires_grad) {
  spend(24 * shape.size());
  tree_.string("shape").wholes(shape);
  tree_.string("requires_grad").boolean(tensor.parameter_requires_grad.value_or(requires_grad));
  tree_.string("parameter").boolean(tensor.parameter_requires_grad.has_value());
}

bool StateWriter::write_composite_tensor(const Value& object) {
  const std::optional<Unwrapped> tensor = unwrap_tensor(object);
  if (!tensor) return false;
  refuse_as_key();
  const std::string_view callee = tensor->call.callee();
  if (!tensor->class_name.empty() || callee.ends_with("_wrapper_subclass")) {
    return write_subclass(*tensor);
  }
  if (tensor->state != nullptr) return false;
  if (callee.ends_with("_rebuild_qtensor")) {
    write_quantized(*tensor);
    return true;
  }
  return callee.ends_with("_rebuild_sparse_tensor") && write_sparse(*tensor);
}

// The arguments are the layout, and (indices, values, shape[, coalesced]) or, for a compressed
// layout, (compressed indices, plain indices, values, shape).
bool StateWriter::write_sparse(const Unwrapped& tensor) {
  constexpr std::string_view opening = "torch.sparse_";
  std::string_view layout = layout_name(tensor.call.argument(0));
  if (!layout.starts_with(opening)) return false;
  layout.remove_prefix(opening.size());
  std::vector<std::string_view> keys{"indices", "values"};
  if (layout == "csr" || layout == "bsr") keys = {"crow_indices", "col_indices", "values"};
  if (layout == "csc" || layout == "bsc") keys = {"ccol_indices", "row_indices", "values"};
  if (keys.size() == 2 && layout != "coo") return false;
  const Value& parts = tensor.call.argument(1);
  const Shape shape = parts.at(keys.size()).wholes();
  const std::optional<Tensor> values = parse_tensor(parts.at(keys.size() - 1));
  if (!values) return false;
  begin_record();
  tree_.string("layout").string(layout);
  write_outer_traits(tensor, shape, false);
  for (std::size_t i = 0; i < keys.size(); ++i) write_field(keys[i], parts.at(i));
  if (layout == "coo") write_field("coalesced", parts.items.size() > 3 ? parts.at(3) : Value{});
  end_record("torch.sparse", false);
  return true;
}

// The quantizer is (scheme, scale, zero point), or (scheme, scales, zero points, axis).
void StateWriter::write_quantized(const Unwrapped& tensor) {
  const Tensor integers = parse_dense_call(tensor.call).value();
  const Value& quantizer = tensor.call.argument(4);
  if (quantizer.sequence().size() < 3) malformed("a quantised tensor has no scale");
  begin_record();
  write_outer_traits(tensor, integers.view.shape, false);
  tree_.string("integers");
  write_tensor(integers, state::child_name(name(), "integers"));
  write_field("scale", quantizer.at(1));
  write_field("zero_point", quantizer.at(2));
  write_field("axis", quantizer.items.size() > 3 ? quantizer.at(3) : Value{});
  end_record("pickle.quantized", true);
}

// A wrapper subclass has no storage, and keeps its tensors in its state. Its arguments are (class,
// dtype, shape, strides, offset, layout, device, requires_grad). Any other subclass has dense data.
bool StateWriter::write_subclass(const Unwrapped& tensor) {
  const Value& call = tensor.call;
  const bool is_wrapper = call.callee().ends_with("_wrapper_subclass");
  const std::string_view class_name = is_wrapper ? call.argument(0).bytes : tensor.class_name;
  if (class_name.starts_with("torch.distributed.")) {
    refuse("it is a {}, of which this file holds only one rank's piece", printable(class_name));
  }
  // A FakeTensor is pickled as a wrapper, and has no values.
  if (class_name.starts_with("torch._subclasses.") || !can_rebuild(class_name, is_wrapper)) {
    return false;
  }
  const std::optional<Tensor> data =
      is_wrapper || call.callee().ends_with("_qtensor") ? std::nullopt : parse_dense_call(call);
  if (!is_wrapper && !data) return false;
  const Shape shape = data ? data->view.shape : call.argument(2).wholes();
  const bool requires_grad = data ? data->requires_grad : call.argument(7).flag();
  begin_record();
  ++subclass_depth_;
  spend(class_name.size());
  tree_.string("class").string(class_name);
  write_outer_traits(tensor, shape, requires_grad);
  if (data) {
    tree_.string("data");
    write_tensor(*data, name());
  } else {
    constexpr std::array<std::pair<std::string_view, std::size_t>, 5> places{
        {{"dtype", 1}, {"strides", 3}, {"offset", 4}, {"layout", 5}, {"device", 6}}};
    for (const auto& [key, place] : places) write_field(key, call.argument(place));
  }
  tree_.string("state");
  write(tensor.state != nullptr ? *tensor.state : Value{});
  --subclass_depth_;
  end_record("pickle.subclass", true);
  return true;
}

// A layout, a quantisation scheme, or a class itself.
bool StateWriter::write_constant(const Value& value) {
  std::string_view constant = layout_name(value);
  if (value.kind == pickle::Kind::global && !is_dtype_name(value.bytes) &&
      (value.bytes.starts_with("torch.per_") || can_rebuild(value.bytes, false))) {
    constant = value.bytes;
  }
  if (constant.empty()) return false;
  write_class("pickle.constant", [&] { write_string(constant); });
  return true;
}

bool StateWriter::write_instance(const Value& object) {
  if (object.kind != pickle::Kind::object || object.number == Value::other ||
      !object.part(Value::appended).items.empty() || !object.part(Value::assigned).items.empty() ||
      unwrap_tensor(object)) {
    return false;
  }
  const bool is_lookup = is_member_lookup(object);
  const std::string_view class_name = is_lookup ? object.argument(0).bytes : object.callee();
  // Whoever skips unknown classes wants a checkpoint that loads without them.
  const bool is_likely =
      out_.unknown.policy != interop::Unknown::opaque && looks_like_enum(object, class_name);
  if (!can_rebuild(class_name, is_likely)) return false;
  begin_record();
  spend(class_name.size());
  tree_.string("class").string(class_name);
  if (is_lookup) {
    write_field("member", object.argument(1));
  } else {
    tree_.string(object.number == Value::called ? "call" : "new");
    write(object.part(Value::arguments));
  }
  if (object.part(Value::state).kind != pickle::Kind::none) {
    tree_.string("state");
    write(object.part(Value::state));
  }
  end_record("pickle.instance", false);
  return true;
}

} // namespace dscheckpoint::torch
