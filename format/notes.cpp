#include "format/notes.hpp"

#include "base/failure.hpp"
#include "format/checksum.hpp"
#include "format/codec/zstd_frames.hpp"

namespace dscheckpoint::format {
namespace {

// Bounds the memory that a damaged note can ask for.
constexpr std::size_t greatest_ratio = 4096;

// The notes of all ranks lie in a key-value store at once, and their lists of names shrink well.
std::optional<std::string> compressed(const std::string& body) {
  if (body.size() < limits::page_bytes) return std::nullopt;
  std::string packed(body.size() / 2, '\0');
  const std::optional<std::size_t> size =
      Compressor(Compressor::Kind::matches)
          .compress(bytes_of(body), std::as_writable_bytes(std::span(packed)));
  if (!size || body.size() / greatest_ratio > *size) return std::nullopt;
  packed.resize(*size);
  return packed;
}

void write_noted_fault(json::Writer& out, const Fault& fault) {
  out.begin_object().key("kind").string(to_string(fault.kind)).key("cause").string(fault.cause);
  out.key("operation").string(fault.operation).key("path").string(fault.path);
  if (fault.offset) out.key("offset").whole(*fault.offset);
  if (fault.bytes_expected) out.key("bytes_expected").whole(*fault.bytes_expected);
  if (fault.bytes_done) out.key("bytes_done").whole(*fault.bytes_done);
  out.key("os_code").whole(static_cast<std::uint32_t>(fault.os_code));
  out.key("tensors").strings(fault.tensors).key("files").strings(fault.files);
  out.key("advice").string(fault.advice).end_object();
}

Fault read_noted_fault(const json::Value& entry) {
  const auto words = [&](std::string_view key) { return std::string(entry.at(key).string()); };
  const auto count = [&](std::string_view key) {
    const auto found = entry.find(key);
    return found ? std::optional(found->whole()) : std::nullopt;
  };
  const auto names = [&](std::string_view key) {
    std::vector<std::string> all;
    for (const json::Value& name : entry.at(key).elements()) all.emplace_back(name.string());
    return all;
  };
  return {.kind = error_kind_named(entry.at("kind").string()),
          .cause = words("cause"),
          .operation = words("operation"),
          .path = words("path"),
          .offset = count("offset"),
          .bytes_expected = count("bytes_expected"),
          .bytes_done = count("bytes_done"),
          .os_code = static_cast<int>(small_whole(entry.at("os_code"))),
          .tensors = names("tensors"),
          .files = names("files"),
          .advice = words("advice")};
}

} // namespace

ErrorKind error_kind_named(std::string_view name) {
  for (const ErrorKind kind : {ErrorKind::damaged, ErrorKind::usage, ErrorKind::exists,
                               ErrorKind::incomplete, ErrorKind::interrupted}) {
    if (name == to_string(kind)) return kind;
  }
  return ErrorKind::io;
}

std::string encode_note(const Note& note) {
  json::Writer out;
  out.begin_object().key("session").string(note.session).key("rank").whole(note.rank);
  out.key("size").whole(note.group_size).key("faults").begin_array();
  for (const Fault& fault : note.faults) write_noted_fault(out, fault);
  out.end_array();
  const std::optional<std::string> packed = compressed(note.body);
  if (packed) out.key("length").whole(note.body.size());
  const std::string rest = out.end_object().take() + '\n' + (packed ? *packed : note.body);
  return to_hex(checksum(bytes_of(rest))) + '\n' + rest;
}

bool looks_like_note(std::string_view head) {
  const std::size_t end = std::min(head.find_first_not_of("0123456789abcdef"), head.size());
  constexpr std::string_view opening = "\n{\"session\":";
  return end == 32 && opening.starts_with(head.substr(end, opening.size()));
}

Note decode_note(std::string_view source) {
  const std::optional<Checksum> stated = from_hex(take_line(source));
  if (stated != checksum(bytes_of(source))) malformed("checksum mismatch");
  const json::Document document(take_line(source));
  const json::Value head = document.root();
  Note note{.session = std::string(head.at("session").string()),
            .rank = small_whole(head.at("rank")),
            .group_size = small_whole(head.at("size")),
            .body = std::string(source)};
  if (const auto length = head.find("length")) {
    if (length->whole() / greatest_ratio > source.size()) malformed("its length is impossible");
    note.body.resize(length->whole());
    Decompressor().decompress(bytes_of(source), std::as_writable_bytes(std::span(note.body)));
  }
  for (const json::Value& entry : head.at("faults").elements()) {
    note.faults.push_back(read_noted_fault(entry));
  }
  return note;
}

std::string_view take_line(std::string_view& rest) {
  const std::size_t end = rest.find('\n');
  if (end == std::string_view::npos) malformed("it is truncated");
  const std::string_view line = rest.substr(0, end);
  rest.remove_prefix(end + 1);
  return line;
}

std::uint32_t small_whole(const json::Value& value) {
  if (value.whole() > UINT32_MAX) malformed("a number is too large");
  return static_cast<std::uint32_t>(value.whole());
}

} // namespace dscheckpoint::format
