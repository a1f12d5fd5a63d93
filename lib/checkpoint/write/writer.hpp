// The steps of writing a checkpoint. save/save.hpp puts them together.
#pragma once

#include "checkpoint/write/destination.hpp"
#include "checkpoint/write/manifest_builder.hpp"
#include "format/parts.hpp"

namespace dscheckpoint::checkpoint {

void check_options(const SaveOptions& options);

void sign(Manifest& manifest, const Destination& destination); // sets ID, time and writer

using Written = format::Part;

// Returns about how much the entries of this rank's files and shards will add to the manifest.
format::ManifestSize size_of_entries(const aio::Context& context, const ManifestBuilder& builder,
                                     const SaveOptions& options);

// Writes this rank's shards, and returns when they are durable. Takes the builder's manifest. With
// `is_indexed` it also writes the rank's segment, and the result names that.
Written write_data(aio::Context& context, const Destination& destination, const Contents& contents,
                   ManifestBuilder& builder, const SaveOptions& options, bool is_indexed);
// Writes the manifest, and its spare copy if there is parity, so that only the commit remains.
SaveResult stage(aio::Context& context, const Destination& destination, Written& written,
                 const SaveOptions& options);

void write_manifest_copy(store::ObjectWriter& out, std::string_view encoded); // finishes `out`
// Throws unless the copy reads back from storage as `encoded`.
void check_manifest_copy(aio::Context& context, const store::Place& path, std::string_view encoded);

} // namespace dscheckpoint::checkpoint
