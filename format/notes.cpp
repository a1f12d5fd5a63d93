#include "format/notes.hpp"

#include "base/failure.hpp"
#include "format/box.hpp"
#include "format/checksum.hpp"
#include "format/json.hpp"
#include "format/manifest.hpp"

namespace dscheckpoint::format {
namespace {

// Returns the first line of `rest`, and leaves what follows it.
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

Claim read_claim(const json::Value& entry, const Manifest& manifest) {
  const std::vector<json::Value> fields = entry.elements();
  if (fields.size() != 5) malformed("a claim must be [tensor, start, shape, holders, digest]");
  const std::optional<Checksum> digest = from_hex(fields[4].string());
  if (!digest || fields[0].whole() >= manifest.tensors.size()) malformed("a claim is impossible");
  Claim claim{fields[0].whole(), {}, small_whole(fields[3]), *digest};
  for (const json::Value& start : fields[1].elements()) claim.box.start.push_back(start.whole());
  for (const json::Value& length : fields[2].elements()) claim.box.shape.push_back(length.whole());
  amending([&] { check_box(claim.box, manifest.tensors[claim.tensor].shape); },
           [](Fault& fault) { fault.kind = ErrorKind::damaged; });
  return claim;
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
  const std::string rest = out.end_array().end_object().take() + '\n' + note.body;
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
  for (const json::Value& entry : head.at("faults").elements()) {
    note.faults.push_back(read_noted_fault(entry));
  }
  return note;
}

std::string encode_part(const Manifest& manifest, const std::vector<Claim>& claims,
                        std::uint64_t reused_bytes) {
  json::Writer out;
  out.begin_object().key("reused").whole(reused_bytes).key("claims").begin_array();
  for (const Claim& claim : claims) {
    out.begin_array().whole(claim.tensor).wholes(claim.box.start).wholes(claim.box.shape);
    out.whole(claim.holders).string(to_hex(claim.digest)).end_array();
  }
  return out.end_array().end_object().take() + '\n' + encode_manifest(manifest);
}

Part decode_part(std::string_view source) {
  const json::Document head(take_line(source));
  Part part{.manifest = decode_manifest(source, Coverage::part),
            .reused_bytes = head.root().at("reused").whole()};
  for (const json::Value& entry : head.root().at("claims").elements()) {
    part.claims.push_back(read_claim(entry, part.manifest));
  }
  return part;
}

} // namespace dscheckpoint::format
