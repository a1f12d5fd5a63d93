#include "interop/numpy/npy.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/endian.hpp"
#include "interop/check/bad_download.hpp"
#include "interop/torch/pickle_text.hpp"

#include <algorithm>
#include <charconv>

namespace dscheckpoint::numpy {
namespace {

constexpr std::size_t max_header_bytes = std::size_t{1} << 20;
constexpr std::size_t max_examined_pickle_bytes = std::size_t{64} << 20;

// The Python literals that repr() gives for a header's values.
class LiteralReader {
public:
  LiteralReader(std::string_view source, bool latin1, pickle::Graph& graph)
      : rest_(source), latin1_(latin1), graph_(graph) {}

  const pickle::Value& read_all() {
    const pickle::Value* root = value(0);
    skip_space();
    if (!rest_.empty()) fail_here();
    return *root;
  }

private:
  using Kind = pickle::Kind;

  [[noreturn]] void fail_here() const {
    malformed("its .npy header cannot be parsed at {}", quote(rest_.substr(0, 20)));
  }

  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  pickle::Value* value(unsigned depth) {
    constexpr unsigned deepest = 64;
    if (depth > deepest) fail_here();
    if (accept("{")) return container(Kind::dict, "}", depth);
    if (accept("[")) return container(Kind::list, "]", depth);
    if (accept("(")) return container(Kind::tuple, ")", depth);
    if (accept("True")) return graph_.add({Kind::boolean, 1});
    if (accept("False")) return graph_.add({Kind::boolean, 0});
    if (accept("'") || accept("u'")) return string('\'');
    if (accept("\"") || accept("u\"")) return string('"');
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (error != std::errc{}) fail_here();
    rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
    accept("L"); // Python 2
    return graph_.add({Kind::integer, number});
  }

  pickle::Value* container(Kind kind, std::string_view closing, unsigned depth) {
    pickle::Value out{kind};
    for (bool more = true; !accept(closing); more = accept(",")) {
      if (!more) fail_here();
      out.items.push_back(value(depth + 1));
      if (kind != Kind::dict) continue;
      if (!accept(":")) fail_here();
      out.items.push_back(value(depth + 1));
    }
    return graph_.add(std::move(out));
  }

  char next() {
    if (rest_.empty()) fail_here();
    const char letter = rest_.front();
    rest_.remove_prefix(1);
    return letter;
  }

  std::uint32_t escape() {
    const char letter = next();
    if (const std::size_t place = std::string_view("\\'\"nrt").find(letter);
        place != std::string_view::npos) {
      return static_cast<std::uint32_t>("\\'\"\n\r\t"[place]);
    }
    const std::size_t count = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    std::uint32_t character = 0;
    if (count == 0 || rest_.size() < count ||
        std::from_chars(rest_.data(), rest_.data() + count, character, 16).ptr !=
            rest_.data() + count ||
        character > 0x10FFFF) {
      fail_here();
    }
    rest_.remove_prefix(count);
    return character;
  }

  pickle::Value* string(char closing) {
    std::string out;
    for (char letter = next(); letter != closing; letter = next()) {
      if (letter == '\\') {
        pickle::append_utf8(out, escape());
      } else if (latin1_) {
        pickle::append_utf8(out, static_cast<unsigned char>(letter));
      } else {
        out += letter;
      }
    }
    return graph_.add({Kind::string, 0, graph_.keep(std::move(out))});
  }

  std::string_view rest_;
  bool latin1_;
  pickle::Graph& graph_;
};

[[noreturn]] void fail_cut_header() {
  malformed("it is truncated inside its .npy header, probably by an unfinished save or download");
}

// Whether only a line break or the like follows `end`, as an editor or a shell may append.
bool is_blank_tail(const interop::Region& file, std::uint64_t end) {
  constexpr std::uint64_t longest_bytes = 16;
  return file.size_bytes - end <= longest_bytes &&
         file.read_text(end, longest_bytes).find_first_not_of(" \t\r\n") == std::string::npos;
}

} // namespace

Header read_header_alone(const interop::Region& file) {
  std::string start = file.read_text(0, 128);
  if (start.empty()) malformed("it is empty, probably from a failed save or download");
  if (!start.starts_with(magic.substr(0, start.size()))) {
    interop::reject_bad_download(start);
    malformed("it does not start as a .npy file does");
  }
  if (start.size() < magic.size() + 6) fail_cut_header();
  const int version = start[magic.size()];
  if (version < 1 || version > 3 || start[magic.size() + 1] != 0) {
    malformed("its .npy version is none of 1.0, 2.0 and 3.0");
  }
  const std::byte* length_field = bytes_of(start).data() + magic.size() + 2;
  const std::size_t text_offset = magic.size() + (version == 1 ? 4 : 6);
  const std::size_t length = version == 1 ? format::load<std::uint16_t>(length_field)
                                          : format::load<std::uint32_t>(length_field);
  Header header{.data_offset = text_offset + length};
  if (header.data_offset > file.size_bytes) fail_cut_header();
  check_limit("the size of the .npy header", length, max_header_bytes);
  if (header.data_offset > start.size()) {
    start += file.read_text(start.size(), header.data_offset - start.size());
  }

  pickle::Graph graph;
  const std::string_view source = std::string_view(start).substr(text_offset, length);
  const pickle::Value& fields = LiteralReader(source, version < 3, graph).read_all();
  const pickle::Value* descr = fields.find("descr");
  const pickle::Value* order = fields.find("fortran_order");
  const pickle::Value* shape = fields.find("shape");
  if (descr == nullptr || order == nullptr || shape == nullptr || fields.items.size() != 6) {
    malformed("its .npy header must hold exactly descr, fortran_order and shape");
  }
  header.type = from_descr(*descr);
  header.fortran_order = order->flag();
  header.shape = shape->wholes();
  header.data_bytes = header.type.has_objects ? 0 : array_bytes(header.type, header.shape);
  return header;
}

Header read_header(const interop::Region& file) {
  Header header = read_header_alone(file);
  if (!fits(header.data_offset, header.data_bytes, file.size_bytes)) {
    malformed("it is truncated, probably by an unfinished save or download: it has {} of the {} "
              "bytes of its array",
              file.size_bytes - header.data_offset, header.data_bytes);
  }
  return header;
}

std::uint64_t check_arrays(const interop::Region& file, const std::function<void()>& poll) {
  std::uint64_t count = 0;
  std::uint64_t end = 0;
  bool ends_as_pickle = false;
  do {
    if (poll) poll();
    if (end > 0 && file.read_text(end, magic.size()) != magic) {
      // NumPy ignores whatever follows. After plain data it may also be the sign of a damaged
      // shape.
      if (ends_as_pickle || is_blank_tail(file, end)) break;
      malformed("{} trailing bytes follow its array", file.size_bytes - end);
    }
    const Header header = read_header(file.part(end, file.size_bytes - end));
    end += header.data_offset + header.data_bytes;
    check_limit("the count of arrays", ++count, limits::max_tensors);
    ends_as_pickle = false;
    if (!header.type.has_objects) continue;
    // Only the pickle knows where it ends.
    if (file.size_bytes - end > max_examined_pickle_bytes) break;
    const std::string rest = file.read_text(end, max_examined_pickle_bytes);
    pickle::Graph graph;
    try {
      const pickle::Parsed array = pickle::parse(rest, graph);
      end += array.size_bytes;
      ends_as_pickle = array.root->kind == pickle::Kind::object &&
                       array.root->part(pickle::Value::state).is_sequence();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::usage) throw;
      break;
    }
  } while (end < file.size_bytes);
  return count;
}

std::string string_literal(std::string_view value) {
  std::string out = "'";
  for (const char letter : value) {
    const bool special = letter == '\\' || letter == '\'' || (letter & 0xE0) == 0;
    out += special ? text("\\x{:02x}", static_cast<int>(letter)) : std::string(1, letter);
  }
  return out + "'";
}

std::string tuple_literal(const std::vector<std::string>& items) {
  std::string out;
  for (const std::string& item : items) out += (out.empty() ? "" : ", ") + item;
  return "(" + out + (items.size() == 1 ? ",)" : ")");
}

std::string encode_header(std::string_view descr, const Shape& shape) {
  constexpr std::size_t alignment = 64;
  std::vector<std::string> lengths;
  for (const std::uint64_t length : shape) lengths.push_back(std::to_string(length));
  const std::string fields =
      text("{{'descr': {}, 'fortran_order': False, 'shape': {}, }}", descr, tuple_literal(lengths));
  const bool ascii = std::ranges::all_of(fields, [](char letter) { return (letter & 0x80) == 0; });
  const char version = !ascii ? '\3' : fields.size() + alignment > UINT16_MAX ? '\2' : '\1';
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  std::string out = std::string(magic) + version + '\0';
  const std::size_t text_offset = out.size() + length_bytes;
  const std::size_t total = round_up(text_offset + fields.size() + 1, alignment);
  for (std::size_t i = 0; i < length_bytes; ++i) {
    out += static_cast<char>((total - text_offset) >> (8 * i));
  }
  out += fields;
  out.resize(total - 1, ' ');
  return out + '\n';
}

} // namespace dscheckpoint::numpy
