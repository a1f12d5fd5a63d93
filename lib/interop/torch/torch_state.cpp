// StateWriter: the walk, plain values and tensors.
#include "interop/torch/torch_state.hpp"

#include "base/expansion.hpp"
#include "base/failure.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace dscheckpoint::torch {
namespace {

constexpr unsigned max_depth = 64;
constexpr std::int64_t largest_exact = std::int64_t{1} << 53;
constexpr std::size_t most_inline_bytes = 16384;
constexpr std::uint64_t node_cost_bytes = 16;

// As Python's hex() spells the little-endian two's complement `bytes`.
std::string integer_hex(std::string bytes) {
  const bool negative = (bytes.back() & 0x80) != 0;
  for (bool carry = true; char& byte : bytes) {
    if (!negative) break;
    byte = static_cast<char>(~static_cast<unsigned char>(byte) + (carry ? 1 : 0));
    carry = carry && byte == 0;
  }
  std::ranges::reverse(bytes);
  const std::string digits = hex_text(bytes);
  return (negative ? "-0x" : "0x") +
         digits.substr(std::min(digits.find_first_not_of('0'), digits.size() - 1));
}

bool is_utf8_with_surrogates(std::string_view rest) {
  while (!rest.empty()) {
    char32_t character = 0;
    const bool surrogate = rest.size() >= 3 && rest[0] == '\xED' && (rest[1] & 0xE0) == 0xA0 &&
                           (rest[2] & 0xC0) == 0x80;
    const std::size_t length = surrogate ? 3 : decode_utf8(rest, character);
    if (length == 0) return false;
    rest.remove_prefix(length);
  }
  return true;
}

// What makes two tensors one: the same elements of the same storage, read the same way.
std::string view_identity(const Tensor& tensor) {
  Shape strides = tensor.view.strides;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (tensor.view.shape[axis] == 1) strides[axis] = 0;
  }
  return text("{} {} {} {} {} {} {}", to_string(tensor.dtype), tensor.view.offset,
              shape_text(tensor.view.shape), shape_text(strides), tensor.conjugate, tensor.negate,
              tensor.storage.key);
}

// Whether a change through one reference to the value would show through the others. Tensors and
// arrays are tied in the manifest instead.
bool is_mutable(const pickle::Value& value) {
  using pickle::Kind;
  if (value.kind != Kind::object) {
    return value.kind == Kind::list || value.kind == Kind::dict || value.kind == Kind::set ||
           value.kind == Kind::bytearray;
  }
  const std::string_view callee = value.callee();
  if (callee == "numpy.dtype" || callee.starts_with("numpy._core.")) return false;
  return callee.starts_with("collections.") || callee.starts_with("numpy.random.") ||
         callee == "builtins.set" || callee == "builtins.bytearray" ||
         value.part(pickle::Value::state).kind != Kind::none;
}

} // namespace

StateWriter::StateWriter(interop::StateBuilder& out, Container file, std::string prefix)
    : out_(out), tree_(out.tree), file_(std::move(file)), prefix_(std::move(prefix)) {
  if (file_.is_script && out.unknown.policy == interop::Unknown::refused) {
    throw Error(Fault{.cause = "it is a TorchScript archive, whose code cannot be represented",
                      .advice = std::string(interop::unknown_advice)});
  }
  constexpr std::uint64_t allowance_bytes = 16 << 20;
  constexpr std::uint64_t growth = 64;
  tree_budget_bytes_ = std::min<std::uint64_t>(allowance_bytes + growth * file_.pickle_bytes,
                                               limits::max_manifest_bytes);
  held_budget_bytes_ = allowance_bytes + file_.pickle_bytes;
  tensor_budget_bytes_ = max_expanded_bytes(file_.content_bytes);
}

void StateWriter::placing_errors(const std::function<void()>& work) {
  amending(work, [&](Fault& fault) {
    constexpr std::size_t most_keys = 8;
    std::string place;
    for (std::size_t i = 0; i < std::min(path_.size(), most_keys); ++i) {
      const std::string key = pickle::key_text(*path_[i]);
      place += text("[{}]", path_[i]->kind == pickle::Kind::string ? quote(key) : printable(key));
    }
    fault.cause = text("state{}{}: {}", place, path_.size() > most_keys ? "..." : "", fault.cause);
  });
}

void StateWriter::write_root() {
  placing_errors([&] { write(*file_.root); });
  note_views();
}

void StateWriter::write_root_items(const std::function<bool(std::string_view)>& takes) {
  if (dictionary_items(*file_.root) == nullptr) refuse("a shard must hold a dictionary");
  const Items items = *dictionary_items(*file_.root);
  placing_errors([&] {
    ++depth_;
    for (std::size_t i = 0; i < items.size(); i += 2) {
      if (!takes(items[i]->string())) continue;
      write_key(*items[i]);
      write_at(*items[i], *items[i + 1]);
    }
  });
  note_views();
}

void StateWriter::note_views() {
  for (auto& [key, tensors] : storage_tensors_) out_.shared.add_storage(std::move(tensors));
}

void StateWriter::spend(std::uint64_t bytes) {
  if (bytes > tree_budget_bytes_) {
    tree_budget_bytes_ = 0; // so that it cannot go on as opaque
    refuse("the state is too large once each reference to a shared value is spelled out");
  }
  tree_budget_bytes_ -= bytes;
}

std::string StateWriter::name() {
  if (key_depth_ > 0) refuse("a tensor cannot be a key or a member of a set");
  std::string out = prefix_;
  for (const Value* key : path_) {
    out = state::child_name(out, pickle::key_text(*key));
    check_limit("the length of a tensor's name", out.size(), limits::max_name_bytes);
  }
  spend(out.size());
  return out;
}

void StateWriter::write(const Value& value) {
  if (!value.is_repeated || key_depth_ > 0 || !out_.marks_repeats || !is_mutable(value) ||
      std::ranges::find(open_, &value) != open_.end()) {
    return write_or_leave_opaque(value);
  }
  spend(node_cost_bytes * (depth_ + 2)); // for its path
  const auto [marker, is_new] = marker_numbers_.try_emplace(&value);
  if (is_new) marker->second = out_.shared.new_number();
  interop::SharedValues::begin_marker(tree_, marker->second);
  write_or_leave_opaque(value);
  interop::SharedValues::end_marker(tree_);
}

// A value that cannot be represented is found out before any of it has been written.
void StateWriter::write_or_leave_opaque(const Value& value) {
  const bool allows_opaque = out_.unknown.policy != interop::Unknown::refused;
  if (allows_opaque && std::ranges::find(open_, &value) != open_.end()) {
    return write_opaque({}, "reference to a value that holds it");
  }
  const std::size_t written_count = tree_.value_count();
  const unsigned depth = depth_;
  open_.push_back(&value);
  try {
    write_known(value);
  } catch (const Error& error) {
    const bool is_unknown =
        error.kind() == ErrorKind::usage || (error.kind() == ErrorKind::damaged && allows_opaque);
    if (!is_unknown || !error.fault().path.empty() || tree_.value_count() != written_count) throw;
    if (!allows_opaque) {
      Fault fault = error.fault();
      if (tree_budget_bytes_ > 0) fault.advice = interop::unknown_advice;
      throw Error(std::move(fault));
    }
    depth_ = depth;
    write_opaque(value, (file_.is_script ? "TorchScript " : "") + type_of(value));
  }
  open_.pop_back();
}

void StateWriter::write_known(const Value& value) {
  using pickle::Kind;
  spend(node_cost_bytes);
  if (++value_count_ % 1024 == 0) out_.poll();
  if (!value.items.empty() && depth_ > max_depth) {
    refuse("it contains itself, or is nested more than {} deep", max_depth);
  }
  ++depth_;
  const auto tagged = [&](std::string_view tag, const std::string& digits) {
    spend(digits.size());
    tree_.text_node(tag, digits);
  };
  switch (value.kind) {
  case Kind::none: tree_.null(); break;
  case Kind::boolean: tree_.boolean(value.flag()); break;
  case Kind::integer:
    if (value.number >= -largest_exact && value.number <= largest_exact) {
      tree_.raw(std::to_string(value.number));
    } else {
      tagged("int", integer_hex({reinterpret_cast<const char*>(&value.number), 8}));
    }
    break;
  case Kind::long_integer: tagged("int", integer_hex(std::string(value.bytes))); break;
  case Kind::real:
    if (std::isfinite(std::bit_cast<double>(value.number))) {
      tree_.raw(pickle::float_text(value));
    } else {
      tagged("float", text("{:016x}", static_cast<std::uint64_t>(value.number)));
    }
    break;
  case Kind::string: write_string(value.bytes); break;
  case Kind::bytes: write_bytes(value); break;
  case Kind::tuple: write_tuple(value.items); break;
  case Kind::list: write_list(value.items); break;
  case Kind::set: write_set("set", value.items); break;
  case Kind::frozenset: write_set("frozenset", value.items); break;
  case Kind::dict: write_mapping("dict", value.items); break;
  case Kind::persistent: refuse("it is a bare storage; save a tensor that views it");
  case Kind::bytearray:
  case Kind::global:
  case Kind::object: write_object(value); break;
  }
  --depth_;
}

void StateWriter::write_at(const Value& key, const Value& value) {
  path_.push_back(&key);
  write(value);
  path_.pop_back();
}

void StateWriter::write_key(const Value& key) {
  ++key_depth_;
  write(key);
  --key_depth_;
}

void StateWriter::refuse_as_key() const {
  if (key_depth_ > 0) malformed("a key or a member of a set is a mutable container");
}

void StateWriter::write_string(std::string_view value) {
  spend(value.size());
  if (is_utf8(value)) {
    tree_.string(value);
    return;
  }
  if (!is_utf8_with_surrogates(value)) malformed("the string {} is not UTF-8", quote(value));
  tree_.text_node("str", hex_text(value));
}

std::string StateWriter::store_once(const Value& identity,
                                    const std::function<std::string()>& add) {
  const auto known = value_names_.find(&identity);
  if (known != value_names_.end()) return out_.add_alias(name(), known->second);
  return value_names_[&identity] = add();
}

interop::Region StateWriter::hold(std::string bytes) {
  if (bytes.size() > held_budget_bytes_) refuse("too many arrays share the same pickled bytes");
  held_budget_bytes_ -= bytes.size();
  return interop::Region::holding(std::move(bytes));
}

void StateWriter::write_bytes(const Value& value) {
  std::string bytes = value_names_.contains(&value) && key_depth_ == 0 ? "" : value.binary();
  if (key_depth_ > 0 || (bytes.size() <= most_inline_bytes && !value_names_.contains(&value))) {
    spend(bytes.size());
    tree_.text_node("bytes", base64(bytes));
    return;
  }
  const std::string stored = store_once(value, [&] {
    const interop::Region held = hold(std::move(bytes));
    return out_.add_tensor(name(), DType::u8, {held.size_bytes}, held);
  });
  tree_.text_node("blob", stored);
}

void StateWriter::write_items(Items items) {
  Value& index = indices_.emplace_back(Value{pickle::Kind::integer});
  tree_.begin_array();
  for (const Value* item : items) {
    write_at(index, *item);
    ++index.number;
  }
  tree_.end_array();
  indices_.pop_back();
}

void StateWriter::write_list(Items items) {
  refuse_as_key();
  write_items(items);
}

void StateWriter::write_tuple(Items items) {
  tree_.begin_node("tuple");
  write_items(items);
  tree_.end_node();
}

void StateWriter::write_set(std::string_view tag, Items items) {
  if (tag == "set") refuse_as_key();
  tree_.begin_items(tag);
  for (const Value* item : items) write_key(*item);
  tree_.end_items();
}

void StateWriter::write_pairs(Items items) {
  tree_.begin_array();
  for (std::size_t i = 0; i < items.size(); i += 2) {
    write_key(*items[i]);
    write_at(*items[i], *items[i + 1]);
  }
  tree_.end_array();
}

void StateWriter::write_mapping(std::string_view tag, Items items, Items attributes) {
  refuse_as_key();
  tree_.begin_node(tag);
  write_pairs(items);
  std::vector<Value*> others;
  for (std::size_t i = 0; i < attributes.size(); i += 2) {
    if (attributes[i]->bytes == "_metadata") {
      tree_.key("metadata");
      write_at(*attributes[i], *attributes[i + 1]);
    } else {
      others.insert(others.end(), {attributes[i], attributes[i + 1]});
    }
  }
  if (!others.empty()) write_attributes(others);
  tree_.end_node();
}

void StateWriter::write_attributes(Items items) {
  static const Value key{pickle::Kind::string, 0, "__dict__"};
  tree_.key("attributes");
  path_.push_back(&key);
  write_mapping("dict", items);
  path_.pop_back();
}

std::string StateWriter::store(const Tensor& tensor, const std::string& wanted) {
  const interop::Region storage = file_.storage(tensor.storage.key);
  const std::uint64_t reach = tensor.view.reach_bytes();
  check_storage_size(tensor.storage.key, std::max(reach, tensor.storage.size_bytes),
                     storage.size_bytes);
  std::string stored;
  const auto [holder, is_new] = view_names_.try_emplace(view_identity(tensor));
  if (is_new || reach == 0) {
    const interop::Region bytes =
        recoded(row_major(storage, tensor.view, out_.slabs),
                {tensor.dtype, file_.big_endian, tensor.conjugate, tensor.negate});
    if (bytes.size_bytes > tensor_budget_bytes_) {
      refuse("its views repeat the bytes of the file too often: this one alone takes {}",
             human_size(bytes.size_bytes));
    }
    tensor_budget_bytes_ -= bytes.size_bytes;
    Shape shape = tensor.view.shape;
    if (tensor.dtype == DType::f4) { // torch counts pairs of these, where the format counts each
      if (shape.empty()) refuse("a scalar of float4 is not supported; give it a dimension");
      shape.back() *= 2;
    }
    stored = holder->second = out_.add_tensor(wanted, tensor.dtype, std::move(shape), bytes);
  } else {
    stored = out_.add_alias(wanted, holder->second);
  }
  file_.note_tensor(tensor.storage.key, stored);
  return stored;
}

void StateWriter::write_tensor(const Tensor& tensor, const std::string& wanted,
                               const Value* instance) {
  spend(node_cost_bytes * (tensor.view.shape.size() + 4) + tensor.storage.device.size());
  const std::string stored = store(tensor, wanted);
  tree_.begin_node("tensor").string(stored);
  out_.write_strides(tensor.view);
  // These come back with other bytes than their storage has.
  const bool is_recoded = file_.big_endian || tensor.conjugate || tensor.negate;
  if (!is_recoded && tensor.view.reach_bytes() > 0) {
    storage_tensors_[tensor.storage.key].push_back({stored, tensor.dtype, tensor.view});
  }
  if (tensor.storage.device != "cpu") tree_.key("device").string(tensor.storage.device);
  if (tensor.requires_grad) tree_.key("requires_grad").boolean(true);
  if (tensor.parameter) tree_.key("parameter").boolean(true);
  if (instance != nullptr && tensor.attributes != nullptr) {
    tree_.key("instance").string(value_names_.try_emplace(instance, stored).first->second);
    write_attributes(tensor.attributes->items);
  }
  tree_.end_node();
}

} // namespace dscheckpoint::torch
