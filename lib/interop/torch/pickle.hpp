// Python's pickle, read as data. A call that the pickle asks for is recorded and never made.
#pragma once

#include "dscheckpoint/tensor.hpp"

#include <deque>
#include <functional>
#include <string>

namespace dscheckpoint::pickle {

inline constexpr std::size_t max_bytes = std::size_t{1} << 30;
inline constexpr std::size_t max_values = std::size_t{1} << 23;

enum class Kind : std::uint8_t {
  none,
  boolean,
  integer,
  long_integer, // `bytes` is its two's complement, little-endian
  real,         // `number` has its bits
  string,
  bytes,
  bytearray,
  tuple,
  list,
  set,
  frozenset,
  dict,       // `items` are keys and values in turn
  global,     // `bytes` is "module.name", as Python 3 and NumPy 2 spell it
  object,     // what a call would return
  persistent, // `items` holds its ID
};

// Values form a graph, which may have cycles. Asking for the wrong kind throws ErrorKind::damaged.
struct Value {
  enum Part { callable, arguments, state, appended, assigned, part_count }; // an object's `items`
  // An object's `number`: whether it is made by a call, by its class's __new__, or in another way.
  enum Origin { called, allocated, other };

  Kind kind = Kind::none;
  std::int64_t number = 0;
  std::string_view bytes;
  std::vector<Value*> items;
  bool is_repeated = false; // the pickle refers to it more than once

  [[nodiscard]] bool is_sequence() const { return kind == Kind::tuple || kind == Kind::list; }
  [[nodiscard]] bool flag() const;
  [[nodiscard]] std::uint64_t whole() const;
  [[nodiscard]] Shape wholes() const;
  [[nodiscard]] std::string_view string() const;
  [[nodiscard]] const std::vector<Value*>& sequence() const;
  [[nodiscard]] const Value& at(std::size_t index) const;      // of a sequence
  [[nodiscard]] const Value* find(std::string_view key) const; // in a dict; null if absent

  // A member of an object's __dict__, or of its slots. find_member() gives null if it is absent.
  [[nodiscard]] const Value* find_member(std::string_view name) const;
  [[nodiscard]] const Value& member(std::string_view name) const;

  // The global that an object calls; empty for anything else.
  [[nodiscard]] std::string_view callee() const;
  [[nodiscard]] const Value& part(Part which) const; // of an object; None if it was not given
  [[nodiscard]] const Value& argument(std::size_t index) const { return part(arguments).at(index); }

  // Bytes, in any of the ways in which the protocols spell them.
  [[nodiscard]] bool is_binary() const;
  [[nodiscard]] std::string binary() const;
};

// Owns values. Their bytes may lie in the source that they were read from.
class Graph {
public:
  Value* add(Value value);
  std::string_view keep(std::string bytes) { return strings_.emplace_back(std::move(bytes)); }

private:
  std::deque<Value> values_;
  std::deque<std::string> strings_;
};

struct Parsed {
  const Value* root = nullptr;
  std::size_t size_bytes = 0;
  std::vector<const Value*> persistent_ids;
};

// Reads the pickle that `source` starts with. Throws ErrorKind::damaged, with bytes_expected set if
// `source` ends too soon, or ErrorKind::usage for an extension code, an out-of-band buffer, and
// what is over a limit. It calls `poll` now and then, which may throw to cancel it. `resolve` may
// give the value that a persistent ID stands for.
Parsed parse(std::string_view source, Graph& graph, const std::function<void()>& poll = {},
             const std::function<Value*(const Value& id)>& resolve = {});

// A dictionary's key as a part of a dotted name: what str() gives for the usual kinds.
std::string key_text(const Value& key);
std::string float_text(const Value& real); // never spelled as an integer

} // namespace dscheckpoint::pickle
