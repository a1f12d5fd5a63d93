// Writes a pickle of protocol 2, with only the instructions that torch.load(weights_only=True)
// runs.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace dscheckpoint::pickle {

// A pickle is a program for a stack machine. The first methods push one value. The others say what
// they take from the stack.
class Writer {
public:
  Writer& none() { return put("N"); }
  Writer& boolean(bool value) { return put(value ? "\x88" : "\x89"); }
  Writer& integer(std::int64_t value);
  Writer& whole(std::uint64_t value);
  Writer& long_integer(std::string_view hex); // as Python's hex() spells it
  Writer& real(double value);
  Writer& string(std::string_view utf8);
  Writer& bytes(std::string_view value);
  Writer& wholes(std::span<const std::uint64_t> values); // a tuple
  Writer& global(std::string_view module, std::string_view name);
  Writer& global(std::string_view full_name); // which may be that of a nested class
  Writer& empty_list() { return put("]"); }
  Writer& empty_dict() { return put("}"); }
  Writer& recall(std::uint32_t memo) { return put("j").put_number(memo, 4); }

  Writer& mark() { return put("("); }
  Writer& tuple() { return put("t"); }     // of the values since the mark
  Writer& append() { return put("e"); }    // those to the list before the mark
  Writer& set_items() { return put("u"); } // those, as keys and values, in the mapping before it

  Writer& begin_call(std::string_view full_name) { return global(full_name).mark(); }
  Writer& end_call() { return tuple().put("R"); }
  Writer& end_new() { return tuple().put("\x81"); } // calls the class's __new__ instead
  Writer& build() { return put("b"); }              // gives an object its state
  Writer& persistent_id() { return put("Q"); }
  std::uint32_t remember(); // the top value, for recall()

  [[nodiscard]] std::string finish() { return std::move(put(".").out_); }

private:
  Writer& put(std::string_view code) {
    out_ += code;
    return *this;
  }
  Writer& put_number(std::uint64_t value, unsigned size_bytes);

  std::string out_ = "\x80\x02";
  std::uint32_t memo_count_ = 0;
};

} // namespace dscheckpoint::pickle
