// export_files() for a checkpoint that is already open.
#pragma once

#include "dscheckpoint/files.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::interop {

inline constexpr std::string_view default_loose_name = "model.safetensors";

// In a folder, the tensors that belong to no saved file go into `loose_name`.
ExportResult export_stored(const store::Stored& stored, const aio::Path& destination,
                           const ExportOptions& options,
                           std::string_view loose_name = default_loose_name);

} // namespace dscheckpoint::interop
