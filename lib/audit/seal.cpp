// seal(): block checksums for files that stay as they are.
#include "audit/seal.hpp"

#include "aio/paths.hpp"
#include "audit/walk.hpp"
#include "base/failure.hpp"
#include "checkpoint/read/verify.hpp"
#include "checkpoint/repair/edits.hpp"
#include "checkpoint/write/parity_writer.hpp"
#include "checkpoint/write/seal_writer.hpp"
#include "format/manifest.hpp"
#include "format/parity.hpp"
#include "format/sealed.hpp"
#include "interop/check/file_scan.hpp"
#include "interop/cover/cover.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/import/source_tree.hpp"
#include "store/sealed.hpp"
#include "store/sealed_access.hpp"
#include "store/sealed_keeping.hpp"

#include <charconv>
#include <set>

namespace dscheckpoint {
namespace auditing {
namespace {

using checkpoint::FileToSeal;

constexpr const char* share_key = "parity"; // in the metadata
// A file's own shard takes 8 KiB, or 28 KiB with parity. A few of those cost little, and they let a
// fault name its block and its tensors.
constexpr std::size_t most_small_files_with_shards = 32;

void refuse_blessing(std::vector<Fault> faults) {
  if (faults.empty()) return;
  for (Fault& fault : faults) {
    if (fault.kind == ErrorKind::io) continue;
    fault.advice = "Nothing was sealed. Repair it, or to take it as it is, seal it by force";
  }
  throw Error(std::move(faults));
}

class Sealing {
public:
  Sealing(aio::Context& context, aio::Path path, const SealOptions& options)
      : context_(context), path_(std::move(path)), force_(options.force),
        is_folder_(aio::path_status(context, path_).type == aio::FileType::directory),
        directory_(store::seal_path(path_, is_folder_)) {
    open_old_seal();
    parity_ = options.parity.value_or(old_parity());
    checkpoint::check_parity_share(parity_);
  }

  SealResult run() {
    const store::SealContents contents = store::list_seal_contents(context_, path_);
    const std::map<std::string, aio::FileStatus>& files = contents.files;
    warn_of_uncovered(contents);
    std::vector<std::string> paths;
    paths.reserve(files.size());
    for (const auto& file : files) paths.push_back(file.first);
    const store::SealAccess access(context_, path_, paths);
    if (old_ && !force_ && parity_ == old_parity() && old_lists(files) &&
        access.fits(old_->stored())) {
      refuse_blessing(old_->verify(path_).faults);
      return summary(old_->manifest(), false);
    }
    if (files.empty() && contents.inner.empty()) {
      if (old_ && !force_) refuse_blessing(old_->verify(path_).faults);
      refuse("{} holds no file to seal", to_utf8(path_));
    }
    if (!force_ && !old_) {
      check_outer_seal();
      check_own_formats();
    }
    const std::vector<FileToSeal> described = describe(files, access);

    const store::Call call;
    const std::unique_ptr<store::Store> place = store::open(context_, directory_);
    const std::unique_ptr<store::Transaction> transaction =
        store::commits(context_, directory_)->begin(call, force_ || old_);
    // Shards that outlived their marker would look like a seal that has lost its manifest.
    if (!old_) transaction->persist();
    if (!force_ && !old_) check_present_covers(paths); // the marker keeps this seal from being one
    const checkpoint::Destination destination{directory_, *place, *transaction, call};
    checkpoint::Written written = checkpoint::write_seal(context_, destination, described, parity_);
    written.manifest.metadata[share_key] = text("{}", parity_);
    written.manifest.metadata[store::seal_access_key] = "as the files";
    // Only now, so that no change can slip in between the two.
    if (old_ && !force_) refuse_blessing(old_->verify(path_).faults);
    check_unchanged(files);
    checkpoint::stage(context_, destination, written, {.parity = parity_});
    access.apply({directory_, written.manifest});
    access.apply_to_folder(directory_);
    transaction->commit(force_ || old_);
    if (const std::optional<aio::Path>& folder = access.private_folder()) {
      context_.warn(text("the seal names files in {}, so only those who may list that folder can "
                         "use the seal and load its files. Seal that folder by itself first, to "
                         "keep this seal open to others",
                         to_utf8(*folder)));
    }
    return summary(written.manifest, true);
  }

private:
  void open_old_seal() {
    if (!store::find_seal(context_, path_)) return;
    std::vector<Fault> faults = faults_of([&] { old_.emplace(context_, path_); });
    const auto saves = store::commits(context_, directory_)->saves();
    const bool never_committed = !store::read_stamp(context_, directory_) &&
                                 std::ranges::none_of(saves, &store::SaveTrace::committed);
    const bool is_unreadable = !faults.empty() && faults.front().kind == ErrorKind::io;
    if (is_unreadable || (!force_ && !never_committed)) refuse_blessing(std::move(faults));
    if (!old_) return;
    // A file that an interrupted repair has mended waits in the old seal, and would go with it.
    // This also syncs a seal whose writer was killed.
    std::vector<KeptFile> kept;
    store::publish_keeping(context_, directory_, old_->manifest(), kept);
    for (const KeptFile& file : kept) {
      context_.warn(text("finished the repair of {}, whose former content is kept as {}",
                         quote(file.file), to_utf8(file.path)));
    }
  }

  [[nodiscard]] bool old_lists(const std::map<std::string, aio::FileStatus>& files) const {
    const std::vector<FileInfo>& listed = old_.value().manifest().files;
    return listed.size() == files.size() && std::ranges::all_of(listed, [&](const FileInfo& file) {
             return !is_folder_ || files.contains(file.path);
           });
  }

  void warn_of_uncovered(const store::SealContents& contents) {
    for (const aio::Path& path : contents.unsupported) {
      context_.warn(
          text("a seal does not cover {}, which is neither a folder, a file nor a link to a file",
               to_utf8(path)));
    }
    for (const aio::Path& folder : contents.inner) {
      faults_of([&] { // the checkpoint's own verification reports what is wrong with it
        if (!store::find_seal(context_, store::Place(folder)))
          warn_of_files_beside(store::Place(folder));
      });
    }
  }

  void warn_of_files_beside(const store::Place& checkpoint) {
    std::set<std::string> own{std::string(format::manifest_name)};
    for (const SealedPart& file :
         format::sealed_files(store::open_stored(context_, checkpoint).manifest)) {
      own.insert(file.path.substr(0, file.path.find('/')));
    }
    for (const std::string& name : aio::list_directory(context_, checkpoint)) {
      if (own.contains(name) || format::parse_own_name(name) || format::is_bookkeeping_name(name) ||
          store::find_seal(context_, checkpoint / from_utf8(name))) {
        continue;
      }
      context_.warn(text("no checksum covers {}, because a seal leaves out the folder of a "
                         "checkpoint. Seal it by itself",
                         to_utf8(checkpoint / from_utf8(name))));
    }
  }

  [[nodiscard]] double old_parity() const {
    double share = 0;
    if (!old_ || !old_->manifest().metadata.contains(share_key)) return share;
    const std::string& digits = old_->manifest().metadata.at(share_key);
    parse_real(digits, share);
    return share;
  }

  // The new seal takes these files over from the seal of a folder above, which must still match.
  void check_outer_seal() {
    const std::optional<aio::Path> outer = find_covering_seal(context_, path_);
    if (!outer || *outer == path_) return;
    const Seal seal(context_, store::Place(*outer));
    outer_id_ = seal.manifest().id;
    std::vector<Fault> faults = seal.verify(path_).faults;
    std::erase_if(faults, [](const Fault& fault) { return fault.kind == ErrorKind::flagged; });
    refuse_blessing(std::move(faults));
  }

  // A file may also be a checkpoint's sealed file, or a link to a file that another seal covers.
  void check_present_covers(const std::vector<std::string>& paths) {
    std::map<std::shared_ptr<const store::Stored>, std::set<std::string>> covered;
    for (const std::string& path : paths) {
      const std::optional<interop::Cover> cover =
          interop::find_cover(context_, is_folder_ ? aio::path_below(path_, path) : path_);
      if (cover && cover->stored->manifest.id != outer_id_)
        covered[cover->stored].insert(cover->file->path);
    }
    for (const auto& cover : covered) {
      const auto is_wanted = [&](const std::string& path) { return cover.second.contains(path); };
      refuse_blessing(
          checkpoint::verify_sealed_files(context_, *cover.first, is_wanted).report.faults);
    }
  }

  // Afterwards the seal speaks for the files, so it must not hide what they show now.
  void check_own_formats() {
    std::vector<Fault> faults;
    walk(
        context_, path_, {.recursive = true, .with_seals = false, .needs_every_file = true},
        [&](const Find& find) {
          // A folder need hold no checkpoint, and a file need have no known format.
          const bool found_nothing =
              find.named && find.fault &&
              (find.fault->kind == ErrorKind::incomplete || find.fault->kind == ErrorKind::usage);
          if (find.fault && !found_nothing) faults.push_back(*find.fault);
          if (!find.kind) return true;
          for (Fault& fault :
               check_foreign(context_, find.path, *find.kind, interop::Reading::checkable).faults) {
            if (fault.kind != ErrorKind::usage) faults.push_back(std::move(fault));
          }
          return true;
        });
    refuse_blessing(std::move(faults));
  }

  std::vector<FileToSeal> describe(const std::map<std::string, aio::FileStatus>& files,
                                   const store::SealAccess& access) {
    // A checksum in the manifest would give away the content of a short private file.
    const auto may_be_small = [&](const std::string& name, std::uint64_t size_bytes) {
      return size_bytes <= format::most_small_file_bytes && access.of_file(name).is_open;
    };
    const std::size_t small_count = std::ranges::count_if(
        files, [&](const auto& file) { return may_be_small(file.first, file.second.size_bytes); });
    std::vector<FileToSeal> described;
    std::map<std::string, std::size_t> uses;
    std::size_t tensor_count = 0;
    for (const auto& [name, status] : files) {
      context_.poll();
      FileToSeal& file = described.emplace_back(
          FileToSeal{is_folder_ ? name : to_utf8(path_.filename()), status.size_bytes});
      format::check_stored_path(file.path);
      file.is_private = !access.of_file(name).is_open;
      file.group = access.of_file(name).group;
      file.is_small =
          small_count > most_small_files_with_shards && may_be_small(name, file.size_bytes);
      if (file.is_small || file.is_private) continue;
      file.tensors = tensors_in(context_, is_folder_ ? aio::path_below(path_, name) : path_);
      // Their names only serve messages, and must not swamp the manifest.
      if ((tensor_count += file.tensors.size()) > limits::max_tensors / 4) file.tensors.clear();
      for (const FileToSeal::Tensor& tensor : file.tensors) ++uses[tensor.info.name];
    }
    for (FileToSeal& file : described) {
      for (FileToSeal::Tensor& tensor : file.tensors) {
        if (uses[tensor.info.name] > 1)
          tensor.info.name = text("{}:{}", file.path, tensor.info.name);
      }
    }
    return described;
  }

  void check_unchanged(const std::map<std::string, aio::FileStatus>& before) {
    if (store::list_seal_contents(context_, path_).files == before) return;
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = "it changed while it was being sealed",
                      .operation = "seal",
                      .path = to_utf8(path_),
                      .advice = "Wait until whatever writes it has finished, then seal it again"});
  }

  static SealResult summary(const Manifest& manifest, bool renewed) {
    SealResult result{renewed, manifest.files.size(), manifest.tensors.size(),
                      content_bytes(manifest)};
    result.seal_bytes = format::encode_manifest(manifest).size() * (manifest.has_spare ? 2 : 1);
    for (const ShardInfo& shard : manifest.shards) {
      result.seal_bytes +=
          format::stored_bytes(shard) - (shard.sealed ? shard.sealed->size_bytes : 0);
    }
    return result;
  }

  aio::Context& context_;
  store::Place path_;
  bool force_;
  bool is_folder_;
  store::Place directory_;
  std::optional<Seal> old_;
  std::string outer_id_; // of the seal above, once that has been checked
  double parity_ = 0;
};

} // namespace

std::vector<FileToSeal::Tensor> tensors_in(aio::Context& context, const aio::Path& path) {
  std::vector<FileToSeal::Tensor> tensors;
  const interop::Region file = interop::open_region(context, path);
  const std::optional<interop::ForeignKind> kind =
      interop::recognise_foreign(file, to_utf8(path.filename()));
  try {
    if (kind == interop::ForeignKind::safetensors) {
      const interop::TensorFile found = interop::read_tensor_file(file);
      for (const safetensors::Entry& entry : found.header.tensors) {
        tensors.push_back(
            {{entry.name, entry.dtype, entry.shape}, found.data_offset + entry.offset});
      }
    } else if (kind == interop::ForeignKind::gguf) {
      for (const auto& tensor : interop::gguf::read_header(file, [&] { context.poll(); }).tensors) {
        tensors.push_back({{tensor.name, tensor.dtype, tensor.shape}, tensor.offset});
      }
    }
  } catch (const Error& error) { // its own check has decided whether that matters
    if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::usage) throw;
  }
  return tensors;
}

namespace {

SealResult seal_checkpoint(aio::Context& context, const store::Place& path,
                           const SealOptions& options) {
  if (format::is_in_place(store::open_stored(context, path).manifest) || !options.force) {
    refuse("{} has checksums already: it is a checkpoint or a seal. To accept an edit of a "
           "checkpoint's sealed file, give --force",
           to_utf8(path));
  }
  const std::optional<SaveResult> saved = checkpoint::accept_edits(context, path, options.parity);
  const store::Stored stored = store::open_stored(context, path);
  return {.renewed = saved.has_value(),
          .file_count = stored.manifest.files.size(),
          .tensor_count = stored.manifest.tensors.size(),
          .content_bytes = content_bytes(stored.manifest),
          .seal_bytes = stored.manifest_bytes};
}

} // namespace
} // namespace auditing

SealResult seal(const std::filesystem::path& path, const SealOptions& options) {
  aio::Context context(options.io);
  return context.with_statistics([&] {
    const store::Place place = store::locate(context, path);
    store::refuse_plain_objects(context, place, "seal");
    if (!place.is_local()) return auditing::seal_checkpoint(context, place, options);
    const bool has_manifest = aio::path_status(context, place).type == aio::FileType::directory &&
                              interop::starts_like_manifest(context, place) &&
                              !store::find_seal(context, place);
    return has_manifest ? auditing::seal_checkpoint(context, place, options)
                        : auditing::Sealing(context, place, options).run();
  });
}

} // namespace dscheckpoint
