// What the ranks of a group write to each other while they save. None of it outlasts the save.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/manifest.hpp"

namespace dscheckpoint::format {

ErrorKind error_kind_named(std::string_view name); // the reverse of to_string(); else io

struct Note {
  std::string session; // drawn by rank 0 for each rendezvous, so that no earlier one's note counts
  std::uint32_t rank = 0;
  std::uint32_t group_size = 0;
  std::vector<Fault> faults; // why the rank has given up, or what it has found
  std::string body;
};

// A checksum, a line of JSON, and the body. Decoding throws ErrorKind::damaged.
std::string encode_note(const Note& note);
bool looks_like_note(std::string_view head); // by its first bytes, which may be cut short
Note decode_note(std::string_view source);

// A rank's statement that it holds a replica of a piece, whichever rank writes that piece.
struct Claim {
  std::size_t tensor = 0; // an index into the part's tensors
  Box box;
  std::uint32_t holders = 1;
  Checksum digest;
};

// What one rank has written: a manifest whose pieces need not tile their tensors.
struct Part {
  Manifest manifest;
  std::vector<Claim> claims;
  std::uint64_t reused_bytes = 0;
};

std::string encode_part(const Manifest& manifest, const std::vector<Claim>& claims,
                        std::uint64_t reused_bytes);
Part decode_part(std::string_view source);

} // namespace dscheckpoint::format
