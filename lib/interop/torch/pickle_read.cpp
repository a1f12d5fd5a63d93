// The stack machine of protocols 0 to 5, as Python's pickletools describes it. It does not recurse,
// and what it builds grows only with its input.
#include "base/failure.hpp"
#include "interop/torch/pickle_text.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

namespace dscheckpoint::pickle {
namespace {

constexpr std::size_t max_opcodes = 8 * max_values;
constexpr std::size_t max_global_bytes = 512;

std::string modern_name(std::string name) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 7> renamed{{
      {"__builtin__.xrange", "builtins.range"},
      {"__builtin__.long", "builtins.int"},
      {"__builtin__.unicode", "builtins.str"},
      {"__builtin__.", "builtins."},
      {"copy_reg.", "copyreg."},
      {"numpy.core.", "numpy._core."},
      {"pathlib._local.", "pathlib."},
  }};
  for (const auto& [old_start, new_start] : renamed) {
    if (name.starts_with(old_start)) return name.replace(0, old_start.size(), new_start);
  }
  return name;
}

class Machine {
public:
  using Resolve = std::function<Value*(const Value&)>;

  Machine(std::string_view source, Graph& graph, const Resolve& resolve)
      : source_(source), graph_(graph), resolve_(resolve) {}

  Parsed run(const std::function<void()>& poll) {
    for (std::size_t count = 1;; ++count) {
      check_limit("the count of pickle instructions", count, max_opcodes);
      if (poll && count % 4096 == 0) poll();
      const auto opcode = static_cast<unsigned char>(take(1).front());
      if (opcode == '.') return {pop(), position_, std::move(persistent_ids_)};
      if (!run_atom(opcode) && !run_container(opcode) && !run_call(opcode) && !run_memory(opcode)) {
        fail_opcode(opcode);
      }
    }
  }

private:
  [[noreturn]] void fail_here(std::string_view why) const {
    malformed("the pickle is malformed before its byte {}: {}", position_, why);
  }

  [[noreturn]] void fail_opcode(unsigned char opcode) const {
    // The extension registry and out-of-band buffers.
    constexpr std::string_view unsupported = "\x82\x83\x84\x97\x98";
    if (unsupported.find(static_cast<char>(opcode)) != std::string_view::npos) {
      refuse("the pickle instruction 0x{:02x} is not supported; save with protocol 2", opcode);
    }
    fail_here(text("0x{:02x} is no instruction", opcode));
  }

  std::string_view take(std::uint64_t size) {
    if (size > source_.size() - position_) {
      throw Error(Fault{.kind = ErrorKind::damaged,
                        .cause = "the pickle is truncated",
                        .bytes_expected = size,
                        .bytes_done = source_.size() - position_});
    }
    position_ += size;
    return source_.substr(position_ - size, size);
  }

  static std::uint64_t little_endian(std::string_view bytes) {
    std::uint64_t value = 0;
    for (std::size_t i = bytes.size(); i > 0; --i) {
      value = value << 8 | static_cast<unsigned char>(bytes[i - 1]);
    }
    return value;
  }

  std::uint64_t take_number(std::size_t size) { return little_endian(take(size)); }
  std::string_view take_counted(std::size_t size) { return take(take_number(size)); }

  std::string_view take_line() {
    const std::size_t end = std::min(source_.find('\n', position_), source_.size());
    const std::string_view line = take(end - position_ + 1);
    return line.substr(0, line.size() - 1);
  }

  void push(Value value) { stack_.push_back(graph_.add(std::move(value))); }
  void push_number(Kind kind, std::uint64_t bits) { push({kind, static_cast<std::int64_t>(bits)}); }

  Value* top() {
    if (stack_.size() == (marks_.empty() ? 0 : marks_.back())) fail_here("the stack is empty");
    return stack_.back();
  }

  Value* pop() {
    Value* value = top();
    stack_.pop_back();
    return value;
  }

  std::vector<Value*> pop_many(std::size_t count) {
    std::vector<Value*> items(count);
    while (count > 0) items[--count] = pop();
    return items;
  }

  std::vector<Value*> pop_marked() {
    if (marks_.empty()) fail_here("a mark is missing");
    std::vector<Value*> items = pop_many(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void push_signed(std::string_view bytes) {
    if (bytes.size() > 8) return push({Kind::long_integer, 0, bytes});
    std::uint64_t bits = little_endian(bytes);
    if (!bytes.empty() && bytes.size() < 8 && (bytes.back() & 0x80) != 0) {
      bits |= UINT64_MAX << (8 * bytes.size());
    }
    push_number(Kind::integer, bits);
  }

  void push_real(std::string_view line) {
    double value = 0;
    const auto [end, error] = parse_real(line, value);
    if (error != std::errc{} || end != line.data() + line.size()) fail_here("it is no number");
    push_number(Kind::real, std::bit_cast<std::uint64_t>(value));
  }

  // Python 2's str, which torch.load decodes as UTF-8.
  void push_old_string(std::string_view bytes) {
    push({is_utf8(bytes) ? Kind::string : Kind::bytes, 0, bytes});
  }

  bool run_atom(unsigned char opcode) {
    switch (opcode) {
    case 'N': push({}); break;
    case 0x88: push_number(Kind::boolean, 1); break;
    case 0x89: push_number(Kind::boolean, 0); break;
    case 'K': push_number(Kind::integer, take_number(1)); break;
    case 'M': push_number(Kind::integer, take_number(2)); break;
    case 'J': push_signed(take(4)); break;
    case 0x8a: push_signed(take_counted(1)); break;
    case 0x8b: push_signed(take_counted(4)); break;
    case 'I':
    case 'L': push(parse_decimal(take_line(), graph_)); break;
    case 'F': push_real(take_line()); break;
    case 'S': push_old_string(graph_.keep(unescape_quoted(take_line()))); break;
    case 'V': push({Kind::string, 0, graph_.keep(unescape_unicode(take_line()))}); break;
    case 'G': {
      const std::string_view bytes = take(8);
      push_number(Kind::real, little_endian(std::string(bytes.rbegin(), bytes.rend())));
      break;
    }
    case 'U': push_old_string(take_counted(1)); break;
    case 'T': push_old_string(take_counted(4)); break;
    case 0x8c: push({Kind::string, 0, take_counted(1)}); break;
    case 'X': push({Kind::string, 0, take_counted(4)}); break;
    case 0x8d: push({Kind::string, 0, take_counted(8)}); break;
    case 'C': push({Kind::bytes, 0, take_counted(1)}); break;
    case 'B': push({Kind::bytes, 0, take_counted(4)}); break;
    case 0x8e: push({Kind::bytes, 0, take_counted(8)}); break;
    case 0x96: push({Kind::bytearray, 0, take_counted(8)}); break;
    default: return false;
    }
    return true;
  }

  void extend(Kind kind, const std::vector<Value*>& items) {
    if (kind == Kind::dict && items.size() % 2 != 0) fail_here("a key has no value");
    Value* target = top();
    if (target->kind == Kind::object) {
      Value*& part = target->items[kind == Kind::dict ? Value::assigned : Value::appended];
      if (part == nullptr) part = graph_.add({kind == Kind::dict ? Kind::dict : Kind::list});
      target = part;
    } else if (target->kind != kind) {
      fail_here("items are added to what cannot hold them");
    }
    target->items.insert(target->items.end(), items.begin(), items.end());
  }

  bool run_container(unsigned char opcode) {
    switch (opcode) {
    case ')': push({Kind::tuple}); break;
    case ']': push({Kind::list}); break;
    case '}': push({Kind::dict}); break;
    case 0x8f: push({Kind::set}); break;
    case 0x85:
    case 0x86:
    case 0x87: push({Kind::tuple, 0, {}, pop_many(opcode - 0x84U)}); break;
    case 't': push({Kind::tuple, 0, {}, pop_marked()}); break;
    case 'l': push({Kind::list, 0, {}, pop_marked()}); break;
    case 0x91: push({Kind::frozenset, 0, {}, pop_marked()}); break;
    case 'd': {
      const std::vector<Value*> items = pop_marked();
      push({Kind::dict});
      extend(Kind::dict, items);
      break;
    }
    case 'a': extend(Kind::list, pop_many(1)); break;
    case 'e': extend(Kind::list, pop_marked()); break;
    case 's': extend(Kind::dict, pop_many(2)); break;
    case 'u': extend(Kind::dict, pop_marked()); break;
    case 0x90: extend(Kind::set, pop_marked()); break;
    default: return false;
    }
    return true;
  }

  Value* global(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > max_global_bytes) fail_here("a class has too long a name");
    Value*& known = globals_[{module, name}];
    if (known == nullptr) {
      known = graph_.add({Kind::global, 0, graph_.keep(modern_name(text("{}.{}", module, name)))});
    }
    return known;
  }

  Value* take_global() {
    const std::string_view module = take_line();
    return global(module, take_line());
  }

  void push_object(Value* callable, Value* arguments, Value::Origin origin) {
    if (arguments->kind != Kind::tuple) fail_here("a call has no tuple of arguments");
    push({Kind::object, origin, {}, {callable, arguments, nullptr, nullptr, nullptr}});
    const bool has_list = arguments->items.size() == 1 && arguments->items[0]->kind == Kind::list;
    if (!has_list || top()->callee() != "collections.OrderedDict") return;
    // Python 2 gives an OrderedDict its items as a list of pairs.
    top()->items[Value::arguments] = tuple_of({});
    for (const Value* pair : arguments->items[0]->items) {
      check_limit("the count of pickled values", ++copied_count_, max_values);
      if (pair->sequence().size() != 2) fail_here("a key has no value");
      extend(Kind::dict, pair->items);
    }
  }

  // Protocols 0 and 1 cannot call __new__, and spell that as _reconstructor(class, base, value).
  void push_call(Value* callable, Value* arguments) {
    const std::vector<Value*>& items = arguments->items;
    if (callable->bytes == "copyreg._reconstructor" && arguments->kind == Kind::tuple &&
        items.size() == 3) {
      if (items[1]->bytes == "builtins.object") {
        return push_object(items[0], tuple_of({}), Value::allocated);
      }
      if (items[1]->bytes == "builtins.str") {
        return push_object(items[0], tuple_of({items[2]}), Value::allocated);
      }
    }
    push_object(callable, arguments, Value::called);
  }

  void push_persistent(Value* id) {
    if (Value* meant = resolve_ ? resolve_(*id) : nullptr) return stack_.push_back(meant);
    persistent_ids_.push_back(id);
    push({Kind::persistent, 0, {}, {id}});
  }

  Value* tuple_of(std::vector<Value*> items) {
    return graph_.add({Kind::tuple, 0, {}, std::move(items)});
  }

  bool run_call(unsigned char opcode) {
    std::vector<Value*> items;
    switch (opcode) {
    case 'c': stack_.push_back(take_global()); break;
    case 0x93:
      items = pop_many(2);
      stack_.push_back(global(items[0]->string(), items[1]->string()));
      break;
    case 'R':
      items = pop_many(2);
      push_call(items[0], items[1]);
      break;
    case 0x81:
      items = pop_many(2);
      push_object(items[0], items[1], Value::allocated);
      break;
    case 0x92: // with keywords, which no class that we represent takes
      items = pop_many(3);
      push_object(items[0], tuple_of({items[1], items[2]}), Value::other);
      break;
    case 'i':
      items = pop_marked();
      push_object(take_global(), tuple_of(items), Value::other);
      break;
    case 'o':
      items = pop_marked();
      if (items.empty()) fail_here("an object has no class");
      push_object(items[0], tuple_of({items.begin() + 1, items.end()}), Value::other);
      break;
    case 'b':
      items = pop_many(1);
      if (top()->kind != Kind::object) fail_here("a state is given to what is no object");
      top()->items[Value::state] = items[0];
      break;
    case 'P': push_persistent(parse_persistent_id(take_line(), graph_)); break;
    case 'Q': push_persistent(pop()); break;
    default: return false;
    }
    return true;
  }

  std::uint64_t take_index() { return parse_decimal(take_line(), graph_).whole(); }

  void remember(std::uint64_t index) {
    if (index >= std::min(source_.size(), max_values)) fail_here("a memo index is too large");
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = top();
  }

  void recall(std::uint64_t index) {
    if (index >= memo_.size() || memo_[index] == nullptr) fail_here("a memo entry is missing");
    memo_[index]->is_repeated = true;
    stack_.push_back(memo_[index]);
  }

  bool run_memory(unsigned char opcode) {
    switch (opcode) {
    case 0x80:
      if (take_number(1) > 5) fail_here("its protocol is unknown");
      break;
    case 0x95: take(8); break; // a frame, which only serves buffering
    case '(': marks_.push_back(stack_.size()); break;
    case '0': pop(); break;
    case '1': pop_marked(); break;
    case '2': stack_.push_back(top()); break;
    case 'p': remember(take_index()); break;
    case 'g': recall(take_index()); break;
    case 'q': remember(take_number(1)); break;
    case 'r': remember(take_number(4)); break;
    case 0x94: remember(memo_.size()); break;
    case 'h': recall(take_number(1)); break;
    case 'j': recall(take_number(4)); break;
    default: return false;
    }
    return true;
  }

  std::string_view source_;
  std::size_t position_ = 0;
  Graph& graph_;
  const Resolve& resolve_;
  std::size_t copied_count_ = 0; // of pairs
  std::vector<Value*> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Value*> memo_;
  std::map<std::pair<std::string_view, std::string_view>, Value*> globals_;
  std::vector<const Value*> persistent_ids_;
};

} // namespace

Parsed parse(std::string_view source, Graph& graph, const std::function<void()>& poll,
             const std::function<Value*(const Value& id)>& resolve) {
  return Machine(source, graph, resolve).run(poll);
}

} // namespace dscheckpoint::pickle
