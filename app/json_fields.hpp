// The JSON form of the library's structs. docs/cli.md lists the fields.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/manifest.hpp"
#include "dscheckpoint/options.hpp"
#include "format/json.hpp"

namespace dscheckpoint::cli {

void write_json(json::Writer& out, const Fault& fault);
void write_json(json::Writer& out, std::span<const Fault> faults);
void write_json(json::Writer& out, const Statistics& statistics);
void write_json(json::Writer& out, const Metadata& metadata);

} // namespace dscheckpoint::cli
