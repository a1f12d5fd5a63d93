#include "interop/numpy/numpy_type.hpp"

#include "base/failure.hpp"
#include "format/json.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

namespace dscheckpoint::numpy {
namespace {

using pickle::Kind;
using pickle::Value;
using NamedType = std::pair<std::string_view, DType>;

constexpr std::array<NamedType, 14> own_types{{
    {"b1", DType::boolean},
    {"u1", DType::u8},
    {"i1", DType::i8},
    {"u2", DType::u16},
    {"i2", DType::i16},
    {"u4", DType::u32},
    {"i4", DType::i32},
    {"u8", DType::u64},
    {"i8", DType::i64},
    {"f2", DType::f16},
    {"f4", DType::f32},
    {"f8", DType::f64},
    {"c8", DType::c64},
    {"c16", DType::c128},
}};
constexpr std::array<NamedType, 6> added_types{{
    {"ml_dtypes.bfloat16", DType::bf16},
    {"ml_dtypes.float8_e5m2", DType::f8_e5m2},
    {"ml_dtypes.float8_e4m3fn", DType::f8_e4m3},
    {"ml_dtypes.float8_e8m0fnu", DType::f8_e8m0},
    {"ml_dtypes.float8_e4m3fnuz", DType::f8_e4m3fnuz},
    {"ml_dtypes.float8_e5m2fnuz", DType::f8_e5m2fnuz},
}};

constexpr std::uint64_t max_item_bytes = INT32_MAX;
constexpr std::size_t max_node_bytes = std::size_t{1} << 20;
constexpr unsigned max_record_depth = 16;

std::string string_node(std::string_view value) {
  if (!is_utf8(value)) malformed("a dtype has a name that is not UTF-8");
  return json::Writer().string(value).take();
}

std::string tuple_node(const std::string& items) { return R"({"tuple":[)" + items + "]}"; }

bool is_time_unit(std::string_view unit) {
  if (unit.empty()) return true;
  if (unit.size() < 3 || !unit.starts_with('[') || !unit.ends_with(']')) return false;
  unit.remove_prefix(unit.find_first_not_of("0123456789", 1));
  return std::string_view(" Y] M] W] D] h] m] s] ms] us] ns] ps] fs] as] ")
             .find(text(" {} ", unit)) != std::string_view::npos;
}

// Such as "<f4", "|S8" or "<M8[ns]".
Type plain_type(std::string_view descr) {
  Type type{string_node(descr)};
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  if (code.starts_with('O')) {
    type.has_objects = true;
    return type;
  }
  const auto own = std::ranges::find(own_types, code, &NamedType::first);
  if (own != own_types.end()) {
    type.stored = own->second;
    type.item_bytes = element_bits(own->second) / 8;
    type.big_endian = descr.starts_with('>') && type.item_bytes > 1;
    return type;
  }
  if (code.size() >= 2) {
    const char* last = code.data() + code.size();
    const auto [end, error] = std::from_chars(code.data() + 1, last, type.item_bytes);
    const bool is_sized = code.find_first_of("SUV") == 0 && error == std::errc{} && end == last;
    const bool is_time =
        (code.starts_with("M8") || code.starts_with("m8")) && is_time_unit(code.substr(2));
    if (is_sized || is_time || code == "f16" || code == "c32") {
      check_limit("the size of a dtype", type.item_bytes, max_item_bytes);
      if (code.starts_with('U')) type.item_bytes *= 4;
      return type;
    }
  }
  malformed("{} is not a NumPy dtype", quote(descr));
}

// A structured dtype, field by field.
class Record {
public:
  void add(const std::string& name_node, const Type& field, const Value* shape) {
    const bool is_padding = name_node == R"("")";
    if (!is_padding && !names_.insert(name_node).second) malformed("a dtype has a field twice");
    std::string items = name_node + "," + field.node;
    const Shape lengths = shape != nullptr ? shape->wholes() : Shape{};
    if (shape != nullptr) items += R"(,{"tuple":)" + json::Writer().wholes(lengths).take() + "}";
    type_.node += (type_.node.empty() ? "" : ",") + tuple_node(items);
    type_.item_bytes += array_bytes(field, lengths);
    type_.has_objects = type_.has_objects || field.has_objects;
    check_limit("the size of a dtype", type_.item_bytes, max_item_bytes);
    check_limit("the length of a dtype's description", type_.node.size(), max_node_bytes);
  }

  void pad_to(std::uint64_t offset) {
    if (offset < type_.item_bytes) refuse("the fields of a dtype overlap or are out of order");
    if (offset == type_.item_bytes) return;
    add(R"("")", plain_type(text("|V{}", offset - type_.item_bytes)), nullptr);
  }

  Type take() {
    type_.node = "[" + type_.node + "]";
    return std::move(type_);
  }

private:
  Type type_;
  std::set<std::string> names_;
};

Type described_type(const Value& descr, unsigned depth) {
  if (descr.kind == Kind::string) return plain_type(descr.bytes);
  check_limit("the nesting of a dtype", depth, max_record_depth);
  Record record;
  for (const Value* field : descr.sequence()) {
    const Value& name = field->at(0);
    record.add(name.is_sequence() ? tuple_node(string_node(name.at(0).string()) + "," +
                                               string_node(name.at(1).string())) // with a title
                                  : string_node(name.string()),
               described_type(field->at(1), depth + 1),
               field->items.size() > 2 ? &field->at(2) : nullptr);
  }
  return record.take();
}

// A pickled dtype's state is (version, order, subarray, names, fields, size, alignment, flags).
enum StatePart { order = 1, subarray, names, fields, item_size, time_unit = 8 };

Type pickled_type(const Value& dtype, unsigned depth);

Type pickled_record(const Value& state, unsigned depth) {
  constexpr std::size_t most_fields = 4096;
  check_limit("the nesting of a dtype", depth, max_record_depth);
  check_limit("the count of a dtype's fields", state.at(fields).items.size() / 2, most_fields);
  Record record;
  for (const Value* name : state.at(names).sequence()) {
    const Value* field = state.at(fields).find(name->string());
    if (field == nullptr) malformed("a dtype lacks its field {}", quote(name->bytes));
    record.pad_to(field->at(1).whole());
    std::string name_node = string_node(name->bytes);
    if (field->items.size() > 2) {
      name_node = tuple_node(string_node(field->at(2).string()) + "," + name_node);
    }
    const Value& sub = field->at(0).part(Value::state).at(subarray);
    const bool is_array = sub.kind != Kind::none;
    record.add(name_node, pickled_type(is_array ? sub.at(0) : field->at(0), depth + 1),
               is_array ? &sub.at(1) : nullptr);
  }
  if (state.at(item_size).number > 0) record.pad_to(state.at(item_size).whole());
  return record.take();
}

Type pickled_type(const Value& dtype, unsigned depth) {
  if (dtype.callee() != "numpy.dtype") {
    refuse("a dtype made by {} is not supported", quote(dtype.callee()));
  }
  const Value& code = dtype.argument(0);
  const Value& state = dtype.part(Value::state);
  if (code.kind == Kind::global) {
    const auto added = std::ranges::find(added_types, code.bytes, &NamedType::first);
    if (added == added_types.end() || depth > 0 || state.at(order).string() == ">") {
      refuse("the dtype {} is not supported", quote(code.bytes));
    }
    return {string_node(to_string(added->second)), element_bits(added->second) / 8, added->second};
  }
  if (state.at(subarray).kind != Kind::none) refuse("a subarray dtype is not supported");
  if (state.at(names).kind != Kind::none) return pickled_record(state, depth);
  std::string descr = text("{}{}", state.at(order).string(), code.string());
  if (code.bytes == "M8" || code.bytes == "m8") {
    const Value& unit = state.at(time_unit).at(1);
    const std::uint64_t count = unit.at(1).whole();
    const std::string name = unit.at(0).binary();
    if (name != "generic") descr += count == 1 ? text("[{}]", name) : text("[{}{}]", count, name);
  }
  return plain_type(descr);
}

} // namespace

Type from_descr(const Value& descr) { return described_type(descr, 0); }

Type from_pickle(const Value& dtype) { return pickled_type(dtype, 0); }

std::optional<std::string> descr_of(DType dtype) {
  const auto own = std::ranges::find(own_types, dtype, &NamedType::second);
  if (own == own_types.end()) return std::nullopt;
  return text("{}{}", element_bits(dtype) == 8 ? '|' : '<', own->first);
}

std::uint64_t array_bytes(const Type& type, const Shape& shape) {
  return byte_size(DType::u8, {byte_size(DType::u8, shape), type.item_bytes});
}

} // namespace dscheckpoint::numpy
