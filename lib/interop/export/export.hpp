// export_files() for a checkpoint that is already open.
#pragma once

#include "dscheckpoint/files.hpp"
#include "interop/export/export_plan.hpp"
#include "interop/open/open.hpp"

namespace dscheckpoint::interop {

// For a salvage, which writes whatever is intact, usable or not. In a folder, the tensors that
// belong to no saved file go into `loose_name`.
ExportResult export_stored(const store::Stored& stored, const aio::Path& destination,
                           const ExportOptions& options,
                           std::string_view loose_name = default_loose_name);

bool names_one_file(const aio::Path& destination); // of tensors, and not a folder

// The same for any source, which is opened with the export's own context.
ExportResult export_opened(const checkpoint::SetOpener& open, const aio::Path& destination,
                           const ExportOptions& options, std::string_view loose_name,
                           bool is_salvage = false);

} // namespace dscheckpoint::interop
