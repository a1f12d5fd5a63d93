// salvage(): an export of the manifest that is left when the lost things are struck from it.
#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "checkpoint/read/pattern_set.hpp"
#include "checkpoint/repair/diagnosis.hpp"
#include "checkpoint/repair/manifest_backup.hpp"
#include "dscheckpoint/audit.hpp"
#include "interop/export/export.hpp"
#include "interop/safetensors/safetensors.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint {
namespace auditing {
namespace {

using Names = std::set<std::string, std::less<>>;

bool selects(checkpoint::PatternSet& patterns, std::string_view name) {
  return patterns.empty() || patterns.match(name);
}

// A fault names a lost tensor's aliases and files with it, so nothing that is kept refers to one.
void strike(Manifest& manifest, const Names& tensors, const Names& files) {
  std::vector<std::size_t> new_index;
  std::size_t kept = 0;
  for (const TensorInfo& tensor : manifest.tensors) {
    new_index.push_back(kept);
    kept += tensors.contains(tensor.name) ? 0 : 1;
  }
  std::erase_if(manifest.tensors, [&](const auto& each) { return tensors.contains(each.name); });
  std::erase_if(manifest.files, [&](const auto& each) { return files.contains(each.path); });
  for (TensorInfo& tensor : manifest.tensors) {
    if (tensor.alias_of) tensor.alias_of = new_index[*tensor.alias_of];
  }
  for (FileInfo& file : manifest.files) {
    for (std::size_t& index : file.tensors) index = new_index[index];
  }
}

void add_statistics(Statistics& total, const Statistics& part) {
  if (total.backend == Backend::automatic) {
    total.backend = part.backend;
    total.direct_io = part.direct_io;
    total.memory_locked = part.memory_locked;
  }
  total.bytes_read += part.bytes_read;
  total.bytes_written += part.bytes_written;
  total.transfers += part.transfers;
  total.short_transfers += part.short_transfers;
  total.retries += part.retries;
  for (const auto messages : {&Statistics::fallbacks, &Statistics::warnings}) {
    for (const std::string& message : part.*messages) {
      if (std::ranges::count(total.*messages, message) == 0) (total.*messages).push_back(message);
    }
  }
}

class Salvage {
public:
  Salvage(const aio::Path& checkpoint, aio::Path destination, const ExportOptions& options)
      : context_(options.io), destination_(std::move(destination)), options_(options),
        only_(options.only), to_one_file_(to_utf8(destination_).ends_with(safetensors::extension) ||
                                          to_utf8(destination_).ends_with(".npz")) {
    const store::Place directory = store::locate(context_, checkpoint);
    aio::locate(context_, destination_);
    options_.io = context_.options(); // so that each export starts from the same folder
    checkpoint::Recovered found = checkpoint::open_or_recover(context_, directory);
    stored_ = std::move(found.stored);
    if (found.fault) result_.faults.push_back(std::move(*found.fault));
  }

  // The first try is a plain export, which also refuses a bad request before any long read. Later
  // ones fail only if a failing disk loses more after the audit.
  SalvageResult run() {
    std::vector<Fault> faults = try_export();
    if (!faults.empty() || !result_.faults.empty()) {
      const VerifyReport report = checkpoint::diagnose(context_, stored_.directory);
      result_.repairable = report.repairable;
      if (!faults.empty()) note_losses(report.faults);
    }
    while (!faults.empty()) {
      note_losses(faults);
      strike(stored_.manifest, tensors_, files_);
      faults = narrow_request() ? try_export() : std::vector<Fault>();
    }
    add_statistics(statistics_, context_.statistics());
    result_.written.statistics = statistics_;
    std::ranges::sort(result_.lost_tensors);
    std::ranges::sort(result_.lost_files);
    return std::move(result_);
  }

private:
  // Returns the faults of a failure that leaving something out can get past, and throws any other.
  std::vector<Fault> try_export() {
    try {
      result_.written =
          interop::export_stored(stored_, destination_, options_,
                                 tensors_.empty() && files_.empty() ? interop::default_loose_name
                                                                    : "salvaged.safetensors");
      add_statistics(statistics_, result_.written.statistics);
      return {};
    } catch (const Error& error) {
      if (!std::ranges::all_of(error.faults(), [&](const Fault& each) { return is_loss(each); })) {
        throw;
      }
      if (error.statistics() != nullptr) add_statistics(statistics_, *error.statistics());
      return error.faults();
    }
  }

  [[nodiscard]] bool is_loss(const Fault& fault) const {
    const auto any_new = [](const std::vector<std::string>& names, const Names& known) {
      return std::ranges::any_of(names, [&](const auto& name) { return !known.contains(name); });
    };
    return (fault.kind == ErrorKind::damaged || fault.kind == ErrorKind::io) &&
           (any_new(fault.tensors, tensors_) || any_new(fault.files, files_));
  }

  // Each fault that concerns the request is reported, and each loss is listed once.
  void note_losses(const std::vector<Fault>& faults) {
    for (const Fault& fault : faults) {
      if (fault.kind == ErrorKind::incomplete) throw Error(fault);
      bool concerns = false;
      const auto note = [&](const auto& names, Names& known, auto& listed, bool wanted) {
        for (const std::string& name : names) {
          const bool is_new = known.insert(name).second;
          if (!wanted || !selects(only_, name)) continue;
          concerns = true;
          if (is_new) listed.push_back(name);
        }
      };
      note(fault.tensors, tensors_, result_.lost_tensors, true);
      note(fault.files, files_, result_.lost_files, !to_one_file_);
      if (concerns && places_.emplace(fault.path, fault.offset).second) {
        result_.faults.push_back(fault);
      }
    }
  }

  // Drops what would now be refused for matching nothing. Returns whether anything is left to
  // write.
  bool narrow_request() {
    const Manifest& left = stored_.manifest;
    const auto any_tensor = [&](const auto& test) {
      return std::ranges::any_of(left.tensors, [&](const auto& each) { return test(each.name); });
    };
    if (!only_.empty()) {
      checkpoint::PatternSet asked(options_.only);
      for (const TensorInfo& tensor : left.tensors) asked.match(tensor.name);
      if (!to_one_file_) {
        for (const FileInfo& file : left.files) asked.match(file.path);
        for (const std::string& directory : left.directories) asked.match(directory);
      }
      std::erase_if(options_.only, [&](const auto& glob) { return !asked.has_matched(glob); });
      if (options_.only.empty()) return false;
    } else if (left.tensors.empty() &&
               (to_one_file_ || (left.files.empty() && left.directories.empty()))) {
      return false;
    }
    if (!any_tensor([&](const std::string& name) {
          return name.starts_with(options_.strip_prefix) && selects(only_, name);
        })) {
      options_.strip_prefix.clear();
    }
    if (!any_tensor([&](const std::string& name) { return selects(only_, name); })) {
      options_.max_file_size_bytes = 0;
    }
    return true;
  }

  aio::Context context_;
  store::Stored stored_;
  aio::Path destination_;
  ExportOptions options_;
  checkpoint::PatternSet only_; // as it was asked
  bool to_one_file_;

  Names tensors_; // all that are lost, asked for or not
  Names files_;
  std::set<std::pair<std::string, std::optional<std::uint64_t>>> places_; // of the faults reported
  Statistics statistics_;
  SalvageResult result_;
};

} // namespace
} // namespace auditing

SalvageResult salvage(const std::filesystem::path& checkpoint,
                      const std::filesystem::path& destination, const ExportOptions& options) {
  return auditing::Salvage(checkpoint, destination, options).run();
}

} // namespace dscheckpoint
