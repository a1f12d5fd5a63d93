// Reads the tokens of a JSON text one at a time. A state tree can hold millions of values, so the
// common tokens are read inline and without copying.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dscheckpoint::json {

struct Number {
  std::string_view spelling;
  bool is_integer = true;                 // it has neither a fraction nor an exponent
  std::optional<std::uint64_t> magnitude; // of an integer, if it fits
};

// Every method throws ErrorKind::damaged if the text is not what it was asked to read. The caller
// keeps track of nesting. The text must outlive the cursor.
class Cursor {
public:
  explicit Cursor(std::string_view source, std::size_t offset = 0)
      : source_(source), at_(source.data() + offset), end_(source.data() + source.size()) {}

  [[nodiscard]] std::size_t offset() const {
    return static_cast<std::size_t>(at_ - source_.data());
  }
  void seek(std::size_t offset) { at_ = source_.data() + offset; }

  // Skips white space, and returns the first character of the next token, or NUL at the end.
  char peek() { return current() > ' ' ? *at_ : skip_space(); }

  // Reads the next token if it is `mark`, and returns whether it was.
  bool accept(char mark) {
    if (peek() != mark) return false;
    ++at_;
    return true;
  }

  void expect(char mark) {
    if (!accept(mark)) refuse_syntax();
  }

  // Reads true, false or null, which peek() has announced.
  void word(std::string_view spelling) {
    if (!source_.substr(offset()).starts_with(spelling)) refuse_syntax();
    at_ += spelling.size();
  }

  // Returns the string's UTF-8, which is valid until the next string is read.
  std::string_view string() {
    expect('"');
    const char* start = at_;
    const char* next = start;
    while (next != end_ && *next >= ' ' && *next <= '~' && *next != '"' && *next != '\\') ++next;
    at_ = next;
    if (current() != '"') return finish_string(start);
    ++at_;
    return {start, static_cast<std::size_t>(next - start)};
  }

  // Reads a number, which peek() has announced.
  Number number() {
    const char* start = at_;
    const char* first = start + (current() == '-' ? 1 : 0);
    const char* next = first;
    std::uint64_t magnitude = 0;
    for (; next != end_ && is_digit(*next); ++next) {
      magnitude = magnitude * 10 + static_cast<std::uint64_t>(*next - '0');
    }
    at_ = next;
    if (next == first || (*first == '0' && next - first > 1)) refuse_syntax();
    constexpr std::ptrdiff_t digits_that_fit = 19;
    const char after = current();
    if (after == '.' || after == 'e' || after == 'E' || next - first > digits_that_fit) {
      return finish_number(start);
    }
    return {{start, static_cast<std::size_t>(next - start)}, true, magnitude};
  }

  [[noreturn]] void refuse_syntax() const;

  // Counts the runs of white space and the strings that are not plain ASCII, so far. A Writer
  // would write any other text exactly as it is.
  std::size_t irregular_count = 0;

private:
  static bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
  [[nodiscard]] char current() const { return at_ == end_ ? '\0' : *at_; }

  char skip_space();
  void skip_digits();
  char32_t code_unit();
  void read_escape();
  std::string_view finish_string(const char* start);
  Number finish_number(const char* start);

  std::string_view source_;
  const char* at_;
  const char* end_;
  std::string unescaped_;
};

// Checks `source` as Document does, without building a tree, and returns the number of elements or
// members of its root.
std::size_t checked_size(std::string_view source);

struct SplitDocument {
  std::string rest;   // with null in place of the member's value
  std::string member; // the value, as Writer::copy() would write it
};

// Checks `source` as Document does, and takes the value of the root object's member `key` out of
// it, without building a tree. Returns nothing if there is no such member.
std::optional<SplitDocument> split_off_member(std::string_view source, std::string_view key);

} // namespace dscheckpoint::json
