// The manifest's member "index", to and from a PieceIndex. check_contents() checks what it says.
#pragma once

#include "dscheckpoint/manifest.hpp"
#include "format/json.hpp"

namespace dscheckpoint::format {

void write_tiling(json::Writer& out, const Tiling& tiling);
Tiling read_tiling(const json::Value& list);

void write_index(json::Writer& out, const PieceIndex& index);
PieceIndex read_index(const json::Value& object);

} // namespace dscheckpoint::format
