// One save's hold on a folder, from its marker to the commit. See docs/architecture.md.
#pragma once

#include "aio/paths.hpp"
#include "format/names.hpp"
#include "store/file/lease.hpp"
#include "store/file/ownership.hpp"
#include "store/file/publishing.hpp"

namespace dscheckpoint::store {

class FileTransaction final : public Transaction {
public:
  FileTransaction(aio::Context& context, Place directory, Call call, bool overwrite); // begins
  FileTransaction(aio::Context& context, Place directory, Call call, std::string id); // joins
  FileTransaction(const FileTransaction&) = delete;
  FileTransaction& operator=(const FileTransaction&) = delete;
  ~FileTransaction() override;

  [[nodiscard]] const std::string& id() const override { return id_; }
  [[nodiscard]] Traits traits() const override {
    return {volume_.in_memory, volume_.serial_writes};
  }

  void check_sealed_path(std::string_view path, bool replace) override;
  std::shared_ptr<ObjectWriter> create(std::string_view name, WriteHints hints) override;
  bool clone(const Place& original, std::string_view name) override;
  void discard(std::string_view name) override;
  void persist() override { aio::sync_directory(context_, directory_); }
  void hand_over() noexcept override { keep_files_ = true; }
  void stage(std::string_view manifest, bool read_back) override;
  void commit(bool replace) override;

private:
  void check_destination(bool overwrite);
  void place_marker(bool overwrite);
  void confine_marker();
  [[nodiscard]] Path marker(format::Role role) const;
  Path claim(std::string_view name);
  [[noreturn]] void fail_fenced() const;
  void remove_files() noexcept;
  void remove_for_all() noexcept;
  [[nodiscard]] bool is_committed();
  void check_committing_alone();
  void confirm_linked_manifest();
  void replace_manifest(bool replace);
  void publish();

  aio::Context& context_;
  Place directory_;
  Call call_;
  std::optional<aio::NewDirectories> new_directories_;
  aio::VolumeStatus volume_;
  std::string id_;
  Lease lease_;       // on the marker, until the commit
  FileNames vouched_; // by the manifest that is to be replaced
  std::string stamp_;
  std::optional<Manifest> sealing_; // the staged manifest, if it has sealed files
  bool keep_files_ = false;
  std::mutex mutex_; // for `files_`
  std::vector<Path> files_;
};

} // namespace dscheckpoint::store
