// Writes the nodes of a state tree as JSON. The text is that of Python's json.dumps with compact
// separators, because the ranks of a group and the copies of a checkpoint are compared by it.
#include "python/native/plain_values.hpp"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>

namespace dscheckpoint::python {
namespace {

std::string_view hexadecimal(std::string_view prefix, std::uint64_t bits, std::string& buffer) {
  std::array<char, 16> digits{};
  const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), bits, 16).ptr;
  return buffer.assign(prefix).append(digits.data(), static_cast<std::size_t>(end - digits.data()));
}

class TreeWriter {
public:
  void write(nb::handle node) {
    signals_.step();
    PyObject* object = node.ptr();
    if (object == Py_None) {
      out += "null";
    } else if (PyBool_Check(object)) {
      out += object == Py_True ? "true" : "false";
    } else if (const std::optional<TaggedNumber> number = tagged_number(object, digits_)) {
      out.append("{\"").append(number->tag).append("\":\"").append(number->digits).append("\"}");
    } else if (PyLong_Check(object)) {
      write_integer(nb::cast<long long>(node));
    } else if (PyUnicode_Check(object)) {
      write_string(object);
    } else if (PyList_Check(object) || PyTuple_Check(object)) {
      write_array(object);
    } else if (PyDict_Check(object)) {
      write_object(nb::borrow<nb::dict>(node));
    } else {
      write_real(nb::cast<double>(node));
    }
  }

  std::string out;

private:
  void write_integer(long long number) {
    std::array<char, 24> digits{};
    const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr;
    out.append(digits.data(), static_cast<std::size_t>(end - digits.data()));
  }

  // Writes a finite number as Python's repr does: with the fewest digits that identify it, and
  // with an exponent unless that lies from -4 to 15.
  void write_real(double number) {
    std::array<char, 32> buffer{};
    const char* end = std::to_chars(buffer.data(), buffer.data() + buffer.size(), number,
                                    std::chars_format::scientific)
                          .ptr;
    std::string_view spelling(buffer.data(), static_cast<std::size_t>(end - buffer.data()));
    if (spelling.starts_with('-')) {
      out += '-';
      spelling.remove_prefix(1);
    }
    const std::size_t mark = spelling.rfind('e');
    if (mark == std::string_view::npos) throw nb::value_error("a node is not a finite number");
    const bool is_small = spelling[mark + 1] == '-';
    std::size_t exponent = 0;
    std::from_chars(&spelling[mark + 2], end, exponent);
    const std::string_view fraction = mark > 1 ? spelling.substr(2, mark - 2) : "";
    if (exponent > (is_small ? 4U : 15U)) {
      out += spelling;
    } else if (is_small) {
      out.append("0.").append(exponent - 1, '0').append(1, spelling.front()).append(fraction);
    } else if (fraction.size() <= exponent) {
      out.append(1, spelling.front()).append(fraction);
      out.append(exponent - fraction.size(), '0').append(".0");
    } else {
      out.append(1, spelling.front()).append(fraction, 0, exponent);
      out.append(1, '.').append(fraction, exponent);
    }
  }

  static bool needs_escape(Py_UCS4 character) {
    return character < ' ' || character > '~' || character == '"' || character == '\\';
  }

  void write_code_unit(Py_UCS4 unit) {
    constexpr std::string_view digits = "0123456789abcdef";
    out += "\\u";
    for (const unsigned shift : {12U, 8U, 4U, 0U}) out += digits[(unit >> shift) & 15U];
  }

  void write_character(Py_UCS4 character) {
    constexpr std::u32string_view meanings = U"\"\\\b\f\n\r\t";
    constexpr std::string_view letters = "\"\\bfnrt";
    if (!needs_escape(character)) {
      out += static_cast<char>(character);
    } else if (const std::size_t index = meanings.find(character); index != meanings.npos) {
      out.append(1, '\\').append(1, letters[index]);
    } else if (character > 0xFFFF) {
      write_code_unit(0xD800 + ((character - 0x10000) >> 10U));
      write_code_unit(0xDC00 + (character & 0x3FFU));
    } else {
      write_code_unit(character);
    }
  }

  void write_string(PyObject* string) {
    Py_ssize_t size = 0;
    const char* utf8 = PyUnicode_AsUTF8AndSize(string, &size);
    if (utf8 == nullptr) PyErr_Clear(); // the loop below writes surrogates too
    Py_ssize_t at = 0;
    out += '"';
    if (utf8 != nullptr) {
      while (at < size && !needs_escape(static_cast<unsigned char>(utf8[at]))) ++at;
      out.append(utf8, static_cast<std::size_t>(at));
    }
    for (const Py_ssize_t length = PyUnicode_GetLength(string); at < length; ++at) {
      write_character(PyUnicode_ReadChar(string, at));
    }
    out += '"';
  }

  void write_array(nb::handle sequence) {
    const SequenceItems items(sequence);
    out += '[';
    for (std::size_t i = 0; i < items.size(); ++i) {
      if (i > 0) out += ',';
      write(items[i]);
    }
    out += ']';
  }

  void write_object(const nb::dict& members) {
    out += '{';
    for (bool is_first = true; const auto [key, value] : members) {
      if (!std::exchange(is_first, false)) out += ',';
      write(key);
      out += ':';
      write(value);
    }
    out += '}';
  }

  std::string digits_;
  SignalCheck signals_;
};

} // namespace

std::optional<TaggedNumber> tagged_number(PyObject* value, std::string& buffer) {
  if (PyFloat_CheckExact(value)) {
    const double real = PyFloat_AsDouble(value);
    if (std::isfinite(real)) return std::nullopt;
    // Its exponent's bits are all set, so it has no leading zero.
    return TaggedNumber{"float", hexadecimal("", std::bit_cast<std::uint64_t>(real), buffer)};
  }
  if (!PyLong_CheckExact(value)) return std::nullopt;
  int overflow = 0;
  const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow != 0) {
    buffer = nb::borrow<nb::str>(owned(PyNumber_ToBase(value, 16))).c_str();
    return TaggedNumber{"int", buffer};
  }
  constexpr long long largest_exact = 1LL << 53; // above it, other JSON readers round
  if (number >= -largest_exact && number <= largest_exact) return std::nullopt;
  const auto bits = static_cast<std::uint64_t>(number);
  return TaggedNumber{"int", number < 0 ? hexadecimal("-0x", 0 - bits, buffer)
                                        : hexadecimal("0x", bits, buffer)};
}

void bind_tree_text(nb::module_& module) {
  module.def("tree_text", [](nb::handle root) {
    TreeWriter writer;
    writer.write(root);
    return string_object(writer.out);
  });
}

} // namespace dscheckpoint::python
