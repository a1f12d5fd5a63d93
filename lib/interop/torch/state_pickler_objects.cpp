// StatePickler: from the way in which the Python package encodes each class to the way in which
// Python pickles it.
#include "base/failure.hpp"
#include "interop/numpy/numpy_type.hpp"
#include "interop/torch/state_pickler.hpp"

#include <algorithm>

namespace dscheckpoint::torch {
namespace {

using NameTable = std::initializer_list<std::pair<std::string_view, std::string_view>>;

std::string_view looked_up(NameTable table, std::string_view key) {
  const auto* const found = std::ranges::find(table, key, &NameTable::value_type::first);
  return found == table.end() ? std::string_view() : found->second;
}

json::Value field_of(const json::Value& fields, std::string_view key) {
  const std::optional<json::Value> found = state::entry_of(fields, key);
  if (!found) malformed("it lacks its {}", quote(key));
  return *found;
}

json::Value item_of(const json::Value& node, std::size_t index) {
  const std::vector<json::Value> items = state::items_of(node);
  if (index >= items.size()) malformed("it has too few parts");
  return items[index];
}

// The runs of digits in a text such as "2026-01-31T12:00:00" or "cuda:1".
Shape numbers_in(std::string_view source) {
  Shape numbers;
  for (const char* next = source.data(); next != source.data() + source.size();) {
    std::uint64_t number = 0;
    const char* end = std::from_chars(next, source.data() + source.size(), number).ptr;
    if (end != next) numbers.push_back(number);
    next = std::max(end, next + 1);
  }
  return numbers;
}

void write_device(pickle::Writer& out, std::string_view device) {
  const std::size_t colon = std::min(device.find(':'), device.size());
  out.begin_call("torch.device").string(device.substr(0, colon));
  for (const std::uint64_t index : numbers_in(device.substr(colon))) out.whole(index);
  out.end_call();
}

} // namespace

// `descr` is as in the state tree: NumPy's own, or the format's name for a type of ml_dtypes.
void StatePickler::write_numpy_dtype(const std::string& descr) {
  const std::string_view extension = looked_up({{"BF16", "bfloat16"},
                                                {"F8_E5M2", "float8_e5m2"},
                                                {"F8_E4M3", "float8_e4m3fn"},
                                                {"F8_E8M0", "float8_e8m0fnu"},
                                                {"F8_E4M3FNUZ", "float8_e4m3fnuz"},
                                                {"F8_E5M2FNUZ", "float8_e5m2fnuz"}},
                                               descr);
  out_.begin_call("numpy.dtype");
  if (!extension.empty()) return void(out_.global("ml_dtypes", extension).end_call());
  if (descr.size() < 3 || parse_dtype(descr)) refuse("NumPy has no {}", quote(descr));
  if (descr[1] == 'M' || descr[1] == 'm') return void(out_.string(descr).end_call());
  out_.string(descr.substr(1)).boolean(false).boolean(true).end_call();
  out_.mark().integer(3).string(descr.substr(0, 1)).none().none().none();
  const Shape length = numbers_in(descr);
  if (length.size() == 1 && (descr[1] == 'U' || descr[1] == 'S' || descr[1] == 'V')) {
    const std::uint64_t width = descr[1] == 'U' ? 4 : 1;
    out_.whole(length[0] * width).whole(width).integer(descr[1] == 'U' ? 8 : 0);
  } else {
    out_.integer(-1).integer(-1).integer(0);
  }
  out_.tuple().build();
}

void StatePickler::write_array(const Node& node) {
  const std::string_view tag = state::tag_of(node);
  const std::optional<Node> recorded = tag == "numpy_dtype" ? node.at(tag) : node.find("dtype");
  if (recorded && recorded->type() != json::Type::string) refuse("it has a record dtype");
  std::string descr(recorded ? recorded->string() : "");
  if (tag == "numpy_dtype") return write_numpy_dtype(descr);
  if (tag == "numpy_scalar") {
    out_.begin_call("numpy._core.multiarray.scalar");
    write_numpy_dtype(descr);
    return void(out_.bytes(from_hex_text(node.at(tag).string())).end_call());
  }
  const DerivedTensor& tensor = tensor_named(node.at(tag).string());
  Shape shape = tensor.shape;
  if (recorded && tensor.dtype == DType::u8 && !shape.empty()) {
    shape.pop_back(); // the item size
  } else { // stored numbers are little-endian, as NumPy makes them when it unpickles an array
    descr = numpy::descr_of(tensor.dtype).value_or(std::string(to_string(tensor.dtype)));
  }
  out_.begin_call("numpy._core.multiarray._reconstruct").global("numpy.ndarray");
  out_.wholes(Shape{0}).bytes("b").end_call().mark().integer(1).wholes(shape);
  write_numpy_dtype(descr);
  out_.boolean(false).bytes(held(node)).tuple().build();
}

void StatePickler::write_object(const Node& node) {
  const std::string_view name = node.at("class").string();
  if (name == state::opaque_class) {
    if (source_.skips_unknown) return write(item_of(node, 1));
    throw Error(Fault{.cause = text("it is an opaque {}", printable(item_of(node, 0).string())),
                      .advice = "To keep only its tensors, ask to skip unknown classes"});
  }
  if (!write_torch_object(node, name) && !write_python_object(node, name) &&
      !write_time(node.at("object"), name) && !write_generator(node, name) &&
      !write_instance(node, name)) {
    refuse("it is a {}, which only Python can rebuild", printable(name));
  }
}

bool StatePickler::write_torch_object(const Node& node, std::string_view name) {
  const Node content = node.at("object");
  if (name == "torch.dtype") {
    out_.global(content.string());
  } else if (name == "torch.device") {
    write_device(out_, content.string());
  } else if (name == "torch.Size") {
    out_.begin_call(name).mark();
    write_items(content);
    out_.tuple().end_call();
  } else if (name == "torch.version") {
    out_.begin_call("torch.torch_version.TorchVersion").string(content.string()).end_new();
  } else if (name == "torch.sparse") {
    write_sparse(content);
  } else {
    return false;
  }
  return true;
}

void StatePickler::write_sparse(const Node& fields) {
  const std::string_view layout = field_of(fields, "layout").string();
  const bool is_parameter = field_of(fields, "parameter").boolean();
  if (is_parameter) out_.begin_call("torch._utils._rebuild_parameter");
  out_.begin_call("torch._utils._rebuild_sparse_tensor")
      .begin_call("torch.serialization._get_layout");
  out_.string(text("torch.sparse_{}", layout)).end_call().mark();
  for (const char* key :
       {"indices", "crow_indices", "col_indices", "ccol_indices", "row_indices", "values"}) {
    if (const std::optional<Node> part = state::entry_of(fields, key)) write_at(key, *part);
  }
  out_.begin_call("torch.Size").mark();
  write_items(field_of(fields, "shape"));
  out_.tuple().end_call();
  if (layout == "coo") write(field_of(fields, "coalesced"));
  out_.tuple().end_call();
  if (!is_parameter) return;
  out_.boolean(field_of(fields, "requires_grad").boolean());
  out_.begin_call("collections.OrderedDict").end_call().end_call();
}

bool StatePickler::write_python_object(const Node& node, std::string_view name) {
  const Node content = node.at("object");
  // The content of the first is the arguments of the class, and that of the second its one
  // argument.
  const std::string_view by_arguments = looked_up({{"builtins.complex", name},
                                                   {"builtins.range", name},
                                                   {"builtins.slice", name},
                                                   {"builtins.bytearray", name},
                                                   {"python.timedelta", "datetime.timedelta"},
                                                   {"python.timezone", "datetime.timezone"}},
                                                  name);
  const std::string_view by_content =
      looked_up({{"pathlib.Path", "pathlib.PosixPath"},
                 {"python.Decimal", "decimal.Decimal"},
                 {"python.UUID", "uuid.UUID"},
                 {"python.ZoneInfo", "zoneinfo.ZoneInfo"},
                 {"omegaconf.DictConfig", "omegaconf.dictconfig.DictConfig"},
                 {"omegaconf.ListConfig", "omegaconf.listconfig.ListConfig"},
                 {"lightning.fabric.utilities.data.AttributeDict", name},
                 {"lightning_fabric.utilities.data.AttributeDict", name}},
                name);
  if (!by_arguments.empty() || !by_content.empty()) {
    out_.begin_call(by_content.empty() ? by_arguments : by_content);
    by_content.empty() ? write_items(content) : write(content);
    out_.end_call();
  } else if (name == "collections.deque") {
    out_.begin_call(name).mark().tuple();
    write(item_of(content, 1));
    out_.end_call().mark();
    write_items(item_of(content, 0));
    out_.append();
  } else if (name == "collections.defaultdict") {
    const std::string_view factory = item_of(content, 0).string(); // "None", or "<class 'list'>"
    const std::size_t start = factory.find('\'') + 1;
    out_.begin_call(name);
    if (start > 0)
      out_.global(text("builtins.{}", factory.substr(start, factory.rfind('\'') - start)));
    out_.end_call().mark();
    write_entries(item_of(content, 1));
    out_.set_items();
  } else if (name == "io.BytesIO") {
    const std::optional<Node> attributes = attributes_of(node);
    const auto position = attributes ? state::entry_of(*attributes, "tell") : std::nullopt;
    if (attributes && state::named_entries_of(*attributes).size() > (position ? 1U : 0U))
      return false;
    out_.begin_call("_io.BytesIO").end_new().mark().bytes(held(content));
    out_.whole(position ? position->whole() : 0).none().tuple().build();
  } else if (name == "python.type" || name == "pickle.constant") {
    const std::string_view constant = content.string();
    if (constant == "torch.strided" || constant.starts_with("torch.sparse_")) {
      out_.begin_call("torch.serialization._get_layout").string(constant).end_call();
    } else {
      out_.global(constant);
    }
  } else {
    return false;
  }
  return true;
}

bool StatePickler::write_time(const Node& content, std::string_view name) {
  if (name != "python.date" && name != "python.time" && name != "python.datetime") return false;
  const bool is_date = name == "python.date";
  if (!is_date && item_of(content, 2).whole() != 0)
    refuse("it is a time that occurs twice in its zone");
  Shape fields = numbers_in((is_date ? content : item_of(content, 0)).string());
  fields.resize(is_date ? 3 : name == "python.time" ? 4 : 7); // the microseconds may be left out
  out_.begin_call(text("datetime{}", name.substr(name.find('.'))));
  for (const std::uint64_t field : fields) out_.whole(field);
  if (!is_date) write(item_of(content, 1));
  out_.end_call();
  return true;
}

bool StatePickler::write_generator(const Node& node, std::string_view name) {
  const Node content = node.at("object");
  if (name ==
      "torch.Generator") { // its state is (seed, offset, bytes), and the bytes include the others
    const std::string bits = held(item_of(content, 1));
    out_.begin_call("torch._C.Generator");
    write_device(out_, item_of(content, 0).string());
    out_.end_call().mark().integer(0).none();
    out_.begin_call("torch._utils._rebuild_tensor_v2");
    write_storage_id(storages_.size(), DType::u8, bits.size(), "cpu");
    storages_.emplace_back(bits);
    out_.integer(0).wholes(Shape{bits.size()}).wholes(Shape{1}).boolean(false);
    out_.begin_call("collections.OrderedDict").end_call().end_call().tuple().build();
    return true;
  }
  if (name == "random.Random") {
    if (attributes_of(node)) return false;
    out_.begin_call(name).end_call();
  } else if (name == "numpy.random.RandomState") {
    out_.begin_call("numpy.random._pickle.__randomstate_ctor");
    out_.string(field_of(content, "bit_generator").string()).end_call();
  } else if (name == "numpy.random.Generator") {
    out_.begin_call("numpy.random._pickle.__generator_ctor");
    out_.begin_call(text("numpy.random.{}", field_of(content, "bit_generator").string()));
    const std::optional<Node> attributes = attributes_of(node);
    if (const auto seeds = attributes ? state::entry_of(*attributes, "seed_seq") : std::nullopt) {
      // A pickle has no call with keywords, but it can give them to a partial().
      out_.begin_call("functools.partial").global("numpy.random.SeedSequence").end_call().mark();
      out_.global("numpy.random.SeedSequence").mark().tuple();
      write(*seeds);
      out_.none().tuple().build().mark().end_call();
    }
    out_.end_call();
    write(content);
    out_.build().end_call();
    return true;
  } else {
    return false;
  }
  write(content);
  out_.build();
  return true;
}

// Gives the object on the stack the entries of `fields`, and the attributes of its node.
void StatePickler::write_state(const std::optional<Node>& fields, const Node& node) {
  const std::optional<Node> attributes = attributes_of(node);
  if (!fields && !attributes) return;
  out_.empty_dict().mark();
  if (fields) write_entries(*fields);
  if (attributes) write_entries(*attributes);
  out_.set_items().build();
}

bool StatePickler::write_instance(const Node& node, std::string_view name) {
  const Node content = node.at("object");
  const std::string_view kind = node.find("kind") ? node.at("kind").string() : "";
  // The content of these is their attributes.
  const std::string_view by_attributes = looked_up(
      {{"argparse.Namespace", name},
       {"python.SimpleNamespace", "types.SimpleNamespace"},
       {"deepspeed.LossScaler", "deepspeed.runtime.fp16.loss_scaler.LossScaler"},
       {"deepspeed.DynamicLossScaler", "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler"},
       {"deepspeed.fragment_address", "deepspeed.utils.tensor_fragment.fragment_address"},
       {"deepspeed.SubparamShape", "deepspeed.checkpoint.universal_checkpoint.SubparamShape"}},
      name);
  if (!by_attributes.empty() || kind == "dataclass") {
    out_.begin_call(by_attributes.empty() ? name : by_attributes).end_new();
    write_state(content, node);
  } else if (kind == "enum") {
    out_.begin_call(
        name == "deepspeed.ZeroStageEnum" ? "deepspeed.runtime.zero.config.ZeroStageEnum" : name);
    write(content);
    out_.end_call();
  } else if (kind == "namedtuple") {
    out_.begin_call(name);
    for (const auto& [key, value] : state::named_entries_of(content))
      write_at(std::string(key), value);
    out_.end_new();
    write_state(std::nullopt, node);
  } else if (name == "pickle.instance") {
    const std::string_view type = field_of(content, "class").string();
    if (const std::optional<Node> member = state::entry_of(content, "member")) {
      out_.begin_call("builtins.getattr").global(type).string(member->string()).end_call();
      return true;
    }
    const std::optional<Node> call = state::entry_of(content, "call");
    out_.begin_call(type);
    write_items(call ? *call : field_of(content, "new"));
    call ? out_.end_call() : out_.end_new();
    if (const std::optional<Node> own = state::entry_of(content, "state")) {
      write(*own);
      out_.build();
    }
  } else {
    return false;
  }
  return true;
}

} // namespace dscheckpoint::torch
