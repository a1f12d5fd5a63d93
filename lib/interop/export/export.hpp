// Writes tensors and files of any source as ordinary files.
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

struct Export {
  std::unique_ptr<TensorSet> source;
  ExportPlan plan;                   // it points into the source's manifest
  std::vector<store::Place> sources; // which no output may replace
  bool is_folder = false;            // the files go into the destination, and not beside it
};

// Plans what export_files() writes. `name` is that of the one file, or empty for a folder.
Export plan_export(std::unique_ptr<TensorSet> source, const std::string& name,
                   const ExportOptions& options, std::string_view loose_name = default_loose_name,
                   bool is_salvage = false);

// Calls `prepare` with the export's own context, and writes the files of its plan. The destination
// may be in a bucket.
ExportResult write_export(const aio::Path& destination, const ExportOptions& options,
                          const std::function<Export(aio::Context&)>& prepare);

} // namespace dscheckpoint::interop
