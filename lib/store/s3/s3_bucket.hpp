// The Bucket driver for Amazon S3 and the servers that speak its protocol.
#pragma once

#include "store/s3/client.hpp"

namespace dscheckpoint::store::s3 {

using bucket::Head;

class S3Bucket final : public bucket::Bucket {
public:
  S3Bucket(aio::Context& context, std::string scheme, std::string name)
      : Bucket(context, std::move(scheme), std::move(name)), client_(*this) {}

  std::optional<Head> head(const std::string& key, std::uint64_t most_bytes,
                           Patience patience) override;
  bool read(const std::string& key, const std::string& etag, std::uint64_t offset,
            std::span<std::byte> out, Patience patience) override;
  std::vector<bucket::Entry> list(const std::string& prefix, bucket::Listing listing,
                                  Patience patience) override;
  std::optional<std::string> put(const std::string& key, std::span<const std::byte> bytes,
                                 const bucket::Condition& condition, Patience patience) override;
  std::shared_ptr<ObjectWriter> upload(const std::string& key, const std::string& note_key,
                                       WriteHints hints, Patience patience) override;
  void abort_upload(const std::string& note, const std::string& key, Patience patience) override;
  bool copy(Bucket& from, const std::string& from_key, const Head& original, const std::string& key,
            const std::string& note_key, Patience patience) override;
  void remove(const std::string& key, Patience patience) override;

  [[nodiscard]] bool copies_on_server() const override { return true; }
  [[nodiscard]] std::string identity() const override { return client_.place(); }

  // The steps of a multipart upload. The first returns its ID, and the second the part's entry in
  // the list that completes the upload.
  std::string begin_multipart(const std::string& key, Patience patience);
  std::string put_part(const std::string& key, const std::string& upload, std::size_t number,
                       std::span<const std::byte> bytes, Patience patience);
  void complete_multipart(const std::string& key, const std::string& upload,
                          const std::string& parts, std::uint64_t size_bytes, Patience patience);

private:
  Reply send(const Request& request, Patience patience);

  Client client_;
};

std::unique_ptr<bucket::Bucket> open_bucket(aio::Context& context, const std::string& scheme,
                                            const std::string& name);

} // namespace dscheckpoint::store::s3
