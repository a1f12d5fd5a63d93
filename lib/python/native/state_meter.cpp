// Encoding a state that is over a limit would take minutes and gigabytes. This walk allocates next
// to nothing and stops at the limit, so it ends in about a second whatever the state holds. Its
// sizes are lower bounds on the tree that _state/encode.py writes: it never refuses what would fit.
#include "python/native/plain_values.hpp"

#include "base/expansion.hpp"
#include "base/failure.hpp"
#include "format/state/writer.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <unordered_map>
#include <unordered_set>

namespace dscheckpoint::python {
namespace {

constexpr const char* bulk_advice = "store bulk data as a tensor, an array or long bytes";

std::uint64_t digit_count(std::uint64_t number) {
  std::uint64_t count = 1;
  for (; number >= 10; number /= 10) ++count;
  return count;
}

std::uint64_t integer_bytes(nb::handle value) {
  int overflow = 0;
  const long long number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow != 0) return nb::cast<std::uint64_t>(value.attr("bit_length")()) / 4;
  const auto bits = static_cast<std::uint64_t>(number);
  return number < 0 ? 1 + digit_count(0 - bits) : digit_count(bits);
}

std::uint64_t float_bytes(double value) {
  std::array<char, 32> digits{};
  const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
  return std::max<std::uint64_t>(static_cast<std::uint64_t>(end - digits.data()), 3); // as in 0.0
}

std::uint64_t character_count(nb::handle string) {
  return static_cast<std::uint64_t>(PyUnicode_GetLength(string.ptr()));
}

// What json.dumps adds to a string's length by escaping characters.
std::uint64_t escape_bytes(nb::handle string) {
  const Py_ssize_t length = PyUnicode_GetLength(string.ptr());
  std::uint64_t added = 0;
  for (Py_ssize_t i = 0; i < length; ++i) {
    const Py_UCS4 character = PyUnicode_ReadChar(string.ptr(), i);
    if (character >= 0xD800 && character <= 0xDFFF) {
      return static_cast<std::uint64_t>(length); // the whole string is written in hexadecimal
    }
    if (character == '"' || character == '\\' || (character >= '\b' && character <= '\r')) {
      added += 1;
    } else if (character < ' ' || character > '~') {
      added += character > 0xFFFF ? 11 : 5;
    }
  }
  return added;
}

class StateMeter {
public:
  explicit StateMeter(std::uint64_t metadata_bytes) : metadata_bytes_(metadata_bytes) {
    check_limit("the size of the metadata", metadata_bytes, limits::max_manifest_bytes);
  }

  // Adds `value` to the totals. If that fails, `keys` gets the keys that lead to the place.
  //
  // describe(value) is called once for each value that is not of a built-in type. It returns None
  // if all values of that type are tensors. Otherwise it returns the bytes of the value's own node,
  // or 0 if it only stands for its contents, and those contents.
  void add(nb::handle value, unsigned depth, nb::handle describe, nb::list keys) {
    describe_ = describe;
    path_.assign(max_state_depth + 2, {});
    try {
      walk(value, {.depth = depth});
      // An entry of the manifest's list of tensors has at least this many values.
      constexpr std::uint64_t values_per_tensor = 11;
      check_values(tree_bytes / 2 + values_per_tensor * tensor_count);
    } catch (...) {
      for (const Step& step : path_) {
        if (step.key.is_valid()) keys.append(step.key);
        if (step.index) keys.append(*step.index);
      }
      throw;
    }
  }

  std::uint64_t tree_bytes = 0;
  std::uint64_t tensor_count = 0;

private:
  struct Place {
    unsigned depth = 0;
    std::uint64_t name_bytes = 0;
    bool in_key = false;

    [[nodiscard]] Place child(std::uint64_t key_bytes) const {
      return {depth + 1, name_bytes + (name_bytes > 0 ? 1 : 0) + key_bytes, in_key};
    }
  };

  struct Step {
    nb::object key;
    std::optional<std::size_t> index;
  };

  struct Description {
    nb::object value; // keeps its address from being used again
    std::uint64_t own_bytes;
    nb::object contents;
  };

  static void check_values(std::uint64_t count) {
    if (count <= limits::max_json_values) return;
    refuse("the number of JSON values is at least {}, over the limit of {}, where every two bytes "
           "of the state's JSON count as one; {}",
           count, limits::max_json_values, bulk_advice);
  }

  void check_room(std::uint64_t more_bytes) const {
    const std::uint64_t size = tree_bytes + more_bytes;
    if (size + metadata_bytes_ > limits::max_manifest_bytes) {
      refuse("the manifest's size is at least {} bytes, over the limit of {}, and the state's JSON "
             "may take {} of them; {}",
             size + metadata_bytes_, limits::max_manifest_bytes, 2 * limits::max_json_values,
             bulk_advice);
    }
    check_values(size / 2); // as encode_manifest() counts
  }

  void spend(std::uint64_t bytes) {
    check_room(bytes);
    tree_bytes += bytes;
  }

  void walk(nb::handle value, const Place& place) {
    signals_.step();
    PyObject* object = value.ptr();
    if (PyLong_CheckExact(object)) return spend(integer_bytes(value));
    if (PyFloat_CheckExact(object)) return spend(float_bytes(PyFloat_AsDouble(object)));
    if (value.is_none() || PyBool_Check(object)) return spend(object == Py_False ? 5 : 4);
    if (PyUnicode_CheckExact(object)) {
      spend(character_count(value) + 2); // first, so that a huge string is not scanned
      return spend(escape_bytes(value));
    }
    if (PyBytes_CheckExact(object)) return add_bytes(nb::len(value), place);
    if (PyList_CheckExact(object)) return walk_sequence(value, place, 2);
    if (PyTuple_CheckExact(object))
      return walk_sequence(value, place, state::empty_node_bytes("tuple"));
    if (PyDict_CheckExact(object)) return walk_dict(value, place);
    if (PyAnySet_CheckExact(object)) return walk_set(value, place);
    walk_other(value, place);
  }

  void add_bytes(std::uint64_t size, const Place& place) {
    if (size > max_inline_bytes && !place.in_key) return add_tensor(place);
    spend(state::empty_node_bytes("bytes") + (size + 2) / 3 * 4);
  }

  void add_tensor(const Place& place) {
    check_limit("the tensor count", ++tensor_count, limits::max_tensors);
    check_limit("the length of a tensor's name", place.name_bytes, limits::max_name_bytes);
    spend(state::empty_node_bytes("blob") + place.name_bytes);
  }

  // Pays for the frame and the commas around `count` values, each of which takes a byte or more.
  void open(const Place& place, std::uint64_t frame_bytes, std::uint64_t count) {
    if (place.depth > max_state_depth) {
      refuse("it contains itself, or is nested more than {} deep", max_state_depth);
    }
    check_room(2 * count);
    spend(frame_bytes + (count > 0 ? count - 1 : 0));
  }

  void walk_sequence(nb::handle sequence, const Place& place, std::uint64_t frame_bytes) {
    const SequenceItems items(sequence);
    open(place, frame_bytes, items.size());
    for (std::size_t i = 0; i < items.size(); ++i) {
      path_[place.depth].index = i;
      walk(items[i], place.child(digit_count(i)));
    }
    path_[place.depth].index.reset();
  }

  void walk_dict(nb::handle items, const Place& place) {
    open(place, state::empty_node_bytes("dict"), 2 * nb::len(items));
    PyObject* next_key = nullptr;
    PyObject* next_value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(items.ptr(), &at, &next_key, &next_value) != 0;) {
      const nb::object key = nb::borrow(next_key);
      const nb::object value = nb::borrow(next_value);
      walk(key, {.depth = place.depth + 1, .in_key = true});
      path_[place.depth].key = key;
      walk(value, place.child(PyUnicode_CheckExact(key.ptr()) ? character_count(key) : 0));
      path_[place.depth].key.reset();
    }
  }

  void walk_set(nb::handle members, const Place& place) {
    open(place, state::empty_node_bytes("set"), nb::len(members));
    for (const nb::handle member : members) {
      walk(member, {.depth = place.depth + 1, .in_key = true});
    }
  }

  void walk_other(nb::handle value, Place place) {
    if (tensor_types_.contains(Py_TYPE(value.ptr()))) return add_tensor(place);
    auto found = described_.find(value.ptr());
    if (found == described_.end()) {
      const nb::object answer = call_python(describe_, value);
      if (answer.is_none()) {
        tensor_types_.insert(Py_TYPE(value.ptr()));
        return add_tensor(place);
      }
      Description description{nb::borrow(value), nb::cast<std::uint64_t>(answer[0]), answer[1]};
      found = described_.emplace(value.ptr(), std::move(description)).first;
    }
    const Description& description = found->second;
    if (description.own_bytes > 0) {
      open(place, 0, 0);
      spend(description.own_bytes);
      ++place.depth;
    }
    walk(description.contents, place);
  }

  SignalCheck signals_;
  std::uint64_t metadata_bytes_;
  nb::handle describe_;    // during add()
  std::vector<Step> path_; // by depth
  std::unordered_set<const PyTypeObject*> tensor_types_;
  std::unordered_map<const PyObject*, Description> described_;
};

} // namespace

void bind_state_meter(nb::module_& module) {
  nb::class_<StateMeter>(module, "StateMeter")
      .def(nb::init<std::uint64_t>())
      .def("add", &StateMeter::add, nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def_rw("tree_bytes", &StateMeter::tree_bytes)
      .def_rw("tensor_count", &StateMeter::tensor_count);
  module.def("check_expansion", check_expansion);
  module.attr("MAX_NAME_BYTES") = limits::max_name_bytes;
  module.attr("MAX_TOTAL_BYTES") = limits::max_total_bytes;
  bind_tree_encoding(module);
  bind_tree_text(module);
  bind_tree_parsing(module);
}

} // namespace dscheckpoint::python
