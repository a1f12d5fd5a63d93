// The options that load and convert share.
#pragma once

#include "app/report.hpp"
#include "app/syntax.hpp"
#include "dscheckpoint/files.hpp"

namespace dscheckpoint::cli {

inline void declare_export_options(Syntax& syntax, ExportOptions& options) {
  syntax.value("--only", "GLOB", "Only these tensors or files; may be repeated",
               [&options](const std::string& glob) { options.only.push_back(glob); });
  syntax.flag("--overwrite", "Replace files at DEST; others there are kept", options.overwrite);
  syntax.value("--strip-prefix", "TEXT", "Remove TEXT from the start of tensor names",
               [&options](const std::string& prefix) { options.strip_prefix = prefix; });
  syntax.size("--max-file-size", "Split the tensors over files, with an index",
              options.max_file_size_bytes);
}

inline void add_export_fields(const ExportResult& result, Report& report) {
  report.add_statistics(result.statistics);
  report.field("tensor_count", result.tensor_count);
  report.field("file_count", result.file_count);
  report.field("size_bytes", result.size_bytes);
}

} // namespace dscheckpoint::cli
