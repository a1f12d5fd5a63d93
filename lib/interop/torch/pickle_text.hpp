// The operands that pickle protocols 0 and 1 spell as text. Each function throws ErrorKind::damaged
// for text that Python would refuse.
#pragma once

#include "interop/torch/pickle.hpp"

namespace dscheckpoint::pickle {

// Decimal digits of any length, with Python 2's "L" or without. "00" and "01" are the booleans.
Value parse_decimal(std::string_view line, Graph& graph);

// Decodes Python's raw-unicode-escape to UTF-8.
std::string unescape_unicode(std::string_view line);
// Decodes the repr() of a Python 2 string, with its quotes, to bytes.
std::string unescape_quoted(std::string_view line);

// Protocol 0 stores str() of a persistent ID. This restores a tuple of strings, classes, integers
// and None, as torch's IDs are. Any other ID stays a string.
Value* parse_persistent_id(std::string_view line, Graph& graph);

// Also encodes a surrogate, as Python's "surrogatepass" does.
void append_utf8(std::string& out, std::uint32_t character);

} // namespace dscheckpoint::pickle
