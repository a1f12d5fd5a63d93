// What the walks over a state's built-in values share. The GIL is held throughout.
#pragma once

#include "python/native/binding.hpp"

namespace dscheckpoint::python {

// Takes over the new reference that a function of Python's returned, or throws its error.
inline nb::object owned(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline void check_status(int status) {
  if (status < 0) throw nb::python_error();
}

inline nb::object string_object(std::string_view utf8) {
  return owned(PyUnicode_FromStringAndSize(utf8.data(), static_cast<Py_ssize_t>(utf8.size())));
}

inline bool is_scalar(PyObject* value) {
  return PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) ||
         value == Py_None || PyBool_Check(value);
}

inline bool is_container(PyObject* value) {
  return PyList_CheckExact(value) || PyTuple_CheckExact(value) || PyDict_CheckExact(value) ||
         PyAnySet_CheckExact(value);
}

// Reads a list or a tuple by index. The numbers of a shuffled list lie scattered over memory, so it
// also asks the processor to fetch an item that the walk will reach soon.
class SequenceItems {
public:
  explicit SequenceItems(nb::handle sequence)
      : sequence_(sequence.ptr()),
        item_at_(PyList_Check(sequence_) ? PyList_GetItem : PyTuple_GetItem) {}

  // Python code that a walk calls may change the length, so the walk must ask before each item.
  [[nodiscard]] std::size_t size() const { return static_cast<std::size_t>(Py_SIZE(sequence_)); }

  nb::object operator[](std::size_t index) const {
#ifdef __GNUC__
    constexpr std::size_t lead = 24;
    if (index + lead < size()) __builtin_prefetch(at(index + lead));
#endif
    return nb::borrow(at(index));
  }

private:
  [[nodiscard]] PyObject* at(std::size_t index) const {
    return item_at_(sequence_, static_cast<Py_ssize_t>(index));
  }

  PyObject* sequence_;
  PyObject* (*item_at_)(PyObject*, Py_ssize_t);
};

// Lets Ctrl-C end a long walk, which calls step() for each value. A signal handler runs Python
// code, so the walk must hold a reference to every object that it is using.
class SignalCheck {
public:
  void step() {
    if (++count_ % interval == 0) check_status(unless_finalised(PyErr_CheckSignals));
  }

private:
  static constexpr unsigned interval = 1U << 14U;
  unsigned count_ = 0;
};

inline constexpr unsigned max_state_depth = 64;
inline constexpr std::size_t max_inline_bytes = 16384; // longer bytes are stored as a tensor

// Whether `value` is a scalar, short bytes, or a list, tuple, dict or set of such values, with no
// subclass among them and within the limit on nesting when it lies at `depth`.
bool is_plain(nb::handle value, unsigned depth, SignalCheck& signals);

// A number that JSON cannot hold exactly, as the tag and the content of its node.
struct TaggedNumber {
  const char* tag;
  std::string_view digits;
};

// Returns nothing for a value that is not such an int or float. The digits lie in `buffer`.
std::optional<TaggedNumber> tagged_number(PyObject* value, std::string& buffer);

void bind_tree_encoding(nb::module_& module);
void bind_tree_text(nb::module_& module);
void bind_tree_parsing(nb::module_& module);

} // namespace dscheckpoint::python
