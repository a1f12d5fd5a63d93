// The options and the report that convert and average share.
#pragma once

#include "app/export_options.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/convert.hpp"

namespace dscheckpoint::cli {

inline void choose_layout(ConvertOptions& options, Layout layout) {
  if (options.layout != Layout::by_name && options.layout != layout) {
    refuse(
        "a native checkpoint and a folder for from_pretrained are different outputs; choose one");
  }
  options.layout = layout;
}

inline void declare_convert_options(Syntax& syntax, ConvertOptions& options) {
  declare_export_options(syntax, options.output);
  syntax.value("--step", "STEP", "Of a run: a step's number, latest (the default) or best",
               [&options](const std::string& step) {
                 if (step.empty()) refuse("the step must be a number, latest or best");
                 options.step = step;
               });
  syntax.value("--dtype", "TYPE", "Cast floating-point tensors to bf16, f16 or f32",
               [&options](const std::string& name) { options.dtype = cast_dtype(name); });
  syntax.value("--pretrained", "", "Write a folder for Hugging Face's from_pretrained",
               [&options](const std::string&) { choose_layout(options, Layout::pretrained); });
  syntax.value("--config-from", "DIR", "The same, with the config and the tokenizer of DIR",
               [&options](const std::string& folder) {
                 if (folder.empty()) refuse("the path is empty");
                 choose_layout(options, Layout::pretrained);
                 options.config_from = from_utf8(folder);
               });
  syntax.flag("--skip-unknown", "Of a pickled class that is not known, keep only its tensors",
              options.skip_unknown);
}

// `verb` is as in "converted A to B".
inline void report_conversion(std::string_view verb, const ExportResult& result,
                              std::string_view destination, Report& report) {
  std::vector<std::string> sources;
  std::string names;
  for (const std::filesystem::path& source : result.sources) {
    names += (names.empty() ? "" : ", ") + sources.emplace_back(to_utf8(source));
  }
  add_export_fields(result, report);
  report.field("sources", json::Writer().strings(sources));
  report.line(text("{} {} to {}: {}, {}, {}", verb, names, destination,
                   counted(result.tensor_count, "tensor"), human_size(result.size_bytes),
                   report.timing(result.size_bytes)));
}

} // namespace dscheckpoint::cli
