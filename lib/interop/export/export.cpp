#include "interop/export/export.hpp"

#include "base/failure.hpp"
#include "interop/export/atomic_output.hpp"
#include "interop/export/bucket_output.hpp"
#include "interop/export/destination_check.hpp"
#include "interop/export/omissions.hpp"
#include "interop/export/output_writer.hpp"
#include "interop/import/usable_weights.hpp"
#include "interop/numpy/npy.hpp"
#include "interop/open/open.hpp"
#include "interop/safetensors/safetensors.hpp"

#include <algorithm>
#include <cerrno>

namespace dscheckpoint {
namespace interop {
namespace {

constexpr std::size_t most_open_outputs = 8;

store::Stored open_for_export(aio::Context& context, const aio::Path& typed) {
  const store::Place path = store::locate(context, typed);
  try {
    return store::open_stored(context, path);
  } catch (const Error& error) {
    const bool is_absent = error.kind() == ErrorKind::usage || error.fault().os_code == ENOENT ||
                           error.fault().os_code == ENOTDIR;
    bool is_foreign = false;
    try {
      is_foreign = is_absent && find_foreign(context, path);
    } catch (const Error& second) {
      if (second.kind() == ErrorKind::interrupted) throw;
    }
    if (!is_foreign) throw;
    throw Error(Fault{.kind = ErrorKind::usage,
                      .cause = "it is another program's file, and no checkpoint",
                      .operation = "open",
                      .path = to_utf8(path),
                      .advice = "Use `dscheckpoint convert`"});
  }
}

void write_to_disk(aio::Context& context, const Export& what, const aio::Path& target,
                   const ExportOptions& options, std::uint64_t& finished_bytes) {
  const TensorSet& source = *what.source;
  AtomicOutput::Layout layout{.folder = what.is_folder ? target : aio::parent_directory(target),
                              .directories = what.plan.directories,
                              .owns_folder = what.is_folder};
  for (const OutputFile& file : what.plan.files) layout.files.push_back(file.path);
  if (source.path().is_local()) layout.source = aio::path_status(context, source.path());
  const auto folder = aio::status_if_present(context, target);
  if (folder && aio::same_file(*folder, layout.source)) {
    refuse("{} is both the checkpoint and the destination", to_utf8(target));
  }
  check_harmless(context, layout, options.only.empty());

  AtomicOutput staged(context, std::move(layout), options.overwrite);
  const aio::VolumeStatus volume = aio::volume_status(context, staged.path_for("."));
  bool at_any_offset = true;
  for (std::span rest(what.plan.files); at_any_offset && !rest.empty();) {
    const std::span batch = rest.first(std::min(rest.size(), most_open_outputs));
    at_any_offset = write_outputs(context, source, staged, batch, volume);
    for (const OutputFile& file : batch) finished_bytes += file.size_bytes;
    rest = rest.subspan(batch.size());
  }
  if (!at_any_offset) {
    staged.start_over();
    finished_bytes = 0;
    for (const OutputFile& file : what.plan.files) {
      write_output_in_order(context, source, staged, file);
      finished_bytes += file.size_bytes;
    }
  }
  source.confirm();
  context.report({"load", 0, 0});
  staged.publish();
}

ExportResult export_checkpoint(const std::function<store::Stored(aio::Context&)>& open,
                               const aio::Path& destination, const ExportOptions& options,
                               std::string_view loose_name, bool is_salvage) {
  const bool is_folder = !names_one_file(destination);
  return write_export(destination, options, [&](aio::Context& context) {
    std::unique_ptr<TensorSet> source = checkpoint::stored_tensors(context, open(context));
    store::add_source(context, source->path(), source->manifest());
    return plan_export(std::move(source), is_folder ? "" : to_utf8(destination.filename()), options,
                       loose_name, is_salvage);
  });
}

} // namespace

bool names_one_file(const aio::Path& destination) {
  const std::string name = to_utf8(destination.filename());
  return name.ends_with(safetensors::extension) || name.ends_with(numpy::archive_extension);
}

Export plan_export(std::unique_ptr<TensorSet> source, const std::string& name,
                   const ExportOptions& options, std::string_view loose_name, bool is_salvage) {
  ExportPlan plan = name.empty() ? plan_folder(source->manifest(), options, loose_name)
                                 : plan_merged(source->manifest(), name, options);
  if (!is_salvage) refuse_unusable_export(source->manifest(), plan);
  leave_out_placeholders(*source, plan);
  warn_of_plain_values(source->manifest(), options.only, plan);
  const store::Place path = source->path();
  return {std::move(source), std::move(plan), {path}, name.empty()};
}

ExportResult write_export(const aio::Path& destination, const ExportOptions& options,
                          const std::function<Export(aio::Context&)>& prepare) {
  // Files are written a few at a time, and progress is reported for all of them together.
  ExportResult result;
  std::uint64_t finished_bytes = 0;
  std::uint64_t shown_bytes = 0;
  IoOptions io = options.io;
  io.on_progress = [&](const Progress& batch) {
    if (!options.io.on_progress) return;
    shown_bytes = std::clamp(finished_bytes + batch.bytes_done, shown_bytes, result.size_bytes);
    options.io.on_progress({batch.phase, shown_bytes, result.size_bytes});
  };
  aio::Context context(io);
  context.keep_buffers_and_threads();
  const store::Place target = store::locate(context, destination);
  const Export what = prepare(context);
  if (what.is_folder) check_not_named_as_file(context, target);
  for (const std::string& warning : what.plan.warnings) context.warn(warning);
  for (const OutputFile& file : what.plan.files) {
    result.size_bytes += file.size_bytes;
    result.tensor_count += file.saved != nullptr ? file.saved->tensors.size() : file.tensors.size();
  }
  result.file_count = what.plan.files.size();
  return context.with_statistics([&] {
    if (target.is_local()) {
      write_to_disk(context, what, target, options, finished_bytes);
    } else {
      upload_outputs(context, what, what.is_folder ? target : target.parent_path(),
                     options.overwrite,
                     [&](const OutputFile& file) { finished_bytes += file.size_bytes; });
    }
    return result;
  });
}

ExportResult export_stored(const store::Stored& stored, const aio::Path& destination,
                           const ExportOptions& options, std::string_view loose_name) {
  return export_checkpoint([&](aio::Context&) { return stored; }, destination, options, loose_name,
                           true);
}

} // namespace interop

ExportResult export_files(const std::filesystem::path& checkpoint,
                          const std::filesystem::path& destination, const ExportOptions& options) {
  const auto open = [&](aio::Context& context) {
    return interop::open_for_export(context, checkpoint);
  };
  return interop::export_checkpoint(open, destination, options, interop::default_loose_name, false);
}

} // namespace dscheckpoint
