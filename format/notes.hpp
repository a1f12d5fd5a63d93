// The messages that the ranks of a group write to each other. None outlasts its call.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/manifest.hpp"
#include "format/json.hpp"

namespace dscheckpoint::format {

ErrorKind error_kind_named(std::string_view name); // the reverse of to_string(); else io

struct Note {
  std::string session; // drawn by rank 0 for each rendezvous, so that no earlier one's note counts
  std::uint32_t rank = 0;
  std::uint32_t group_size = 0;
  std::vector<Fault> faults; // why the rank has given up, or what it has found
  std::string body;
};

// A checksum, a line of JSON, and the body, compressed if it is long. Decoding throws
// ErrorKind::damaged.
std::string encode_note(const Note& note);
bool looks_like_note(std::string_view head); // by its first bytes, which may be cut short
Note decode_note(std::string_view source);

// For the decoders of notes and of their bodies.
std::string_view take_line(std::string_view& rest); // returns the first line, and leaves the rest
std::uint32_t small_whole(const json::Value& value);

} // namespace dscheckpoint::format
