// manifest.json, to and from a Manifest.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <string_view>

namespace dscheckpoint::format {

// A manifest starts with its stamp: this opening, the checksum of the rest in hex, and `",`.
inline constexpr std::string_view manifest_opening = R"({"checksum":")";
inline constexpr std::size_t manifest_stamp_bytes = manifest_opening.size() + 32 + 2;

// Puts the stamp before `rest`: the other members and the closing brace.
std::string stamp_manifest(std::string_view rest);

bool matches_stamp(std::string_view source);

// The original of a manifest whose line endings were changed, or that gained a byte order mark.
// None unless that matches the checksum.
std::optional<std::string> undo_text_conversion(std::string_view source);

// Whether a file whose first 128 bytes are `head` was one of our manifests, however damaged or cut
// short it is now. Other programs' manifests may start with a checksum too.
bool looks_like_manifest(std::string_view head);

std::string encode_manifest(const Manifest& manifest);

enum class Coverage {
  whole,
  part, // of some ranks: the pieces and the grids need not tile their tensors
};

// Throws ErrorKind::damaged, or ErrorKind::usage for a newer format or a manifest over a limit.
// The result has passed check_contents() and check_extents().
Manifest decode_manifest(std::string_view source, Coverage coverage = Coverage::whole);

// Refuses names, shapes, pieces, aliases and files that do not describe one consistent whole.
void check_contents(const Manifest& manifest, Coverage coverage = Coverage::whole);
// Refuses impossible shards, and extents that do not add up to their piece or file.
void check_extents(const Manifest& manifest);
// The same for the extents of one piece, whose size is `size_bytes`.
void check_piece_extents(const Manifest& manifest, const std::vector<Extent>& extents,
                         std::uint64_t size_bytes);

} // namespace dscheckpoint::format
