#include "checkpoint/run/group_restore.hpp"

#include "base/failure.hpp"
#include "checkpoint/distributed/rendezvous.hpp"
#include "format/json.hpp"

namespace dscheckpoint::checkpoint {
namespace {

// What rank 0 proposes: a step, and the manifest that it must have.
struct Proposal {
  std::optional<std::uint64_t> step; // none: the run has no checkpoint
  std::string id;
};

std::string encode_proposal(const Proposal& proposal) {
  json::Writer out;
  out.begin_object().key("restore").string(proposal.id);
  if (proposal.step) out.key("step").whole(*proposal.step);
  return out.end_object().take();
}

Proposal decode_proposal(const std::string& body) {
  const json::Document document(body);
  const auto step = document.root().find("step");
  return {step ? std::optional(step->whole()) : std::nullopt,
          std::string(document.root().at("restore").string())};
}

// Each candidate has a rendezvous of its own, whose outcome is empty if every rank has loaded it.
class Restoration {
public:
  Restoration(const RunFolder& folder, const ManagerOptions& options, const GroupRestore& work)
      : folder_(folder), options_(options), work_(work), context_(options.save.io),
        candidates_(context_, folder.root(), options.on_warning) {}

  std::optional<std::uint64_t> run() {
    for (bool first = true, settled = false; !settled; first = false) {
      Rendezvous rendezvous(CallId(*options_.save.group, folder_.root()), options_.save.io,
                            "resume");
      rendezvous.attend([&] {
        if (first) work_.prepare();
        settled = rendezvous.turn().rank == 0 ? lead(rendezvous) : follow(rendezvous);
      });
    }
    return proposal_.step;
  }

private:
  // Returns the damage that `work` met. Any other failure ends the rendezvous, and so the
  // restoring.
  static std::vector<Fault> damage_in(const std::function<void()>& work) {
    try {
      work();
      return {};
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::incomplete) throw;
      return {error.fault()};
    }
  }

  [[nodiscard]] Reader open() const {
    return open_step(folder_.path_of(*proposal_.step), options_.save.io);
  }

  bool lead(Rendezvous& rendezvous) {
    std::optional<Reader> reader;
    while (!reader) {
      const Step* step = candidates_.next();
      proposal_ = {step != nullptr ? std::optional(step->step) : std::nullopt, {}};
      if (step == nullptr) break;
      for (Fault& fault : damage_in([&] { reader = open(); })) pass_over(std::move(fault));
    }
    if (reader) proposal_.id = reader->manifest().id;
    rendezvous.call(encode_proposal(proposal_));
    std::optional<Fault> found;
    const auto note_damage = [&](std::uint32_t rank, const std::vector<Fault>& faults) {
      if (found || faults.empty()) return;
      found = faults.front();
      found->cause = text("on rank {}: {}", rank, found->cause);
    };
    if (reader) note_damage(0, damage_in([&] { work_.load(*proposal_.step, *reader); }));
    rendezvous.gather([&](const format::Note& note) { note_damage(note.rank, note.faults); });
    if (found) pass_over(*found);
    if (reader && !found) candidates_.accept();
    rendezvous.prepare_outcome(found ? found->describe() : "");
    rendezvous.conclude();
    return !found;
  }

  void pass_over(Fault fault) {
    if (candidates_.reject(Error(std::move(fault)))) work_.on_damage(*proposal_.step);
  }

  bool follow(Rendezvous& rendezvous) {
    proposal_ = decode_proposal(rendezvous.await_call());
    rendezvous.report({}, damage_in([&] {
                        if (!proposal_.step) return;
                        const Reader reader = open();
                        if (reader.manifest().id != proposal_.id) {
                          fail(ErrorKind::incomplete, "it is not the checkpoint that rank 0 sees");
                        }
                        work_.load(*proposal_.step, reader);
                      }));
    return rendezvous.await_outcome().empty();
  }

  const RunFolder& folder_;
  const ManagerOptions& options_;
  const GroupRestore& work_;
  aio::Context context_;
  Candidates candidates_; // only rank 0 asks it
  Proposal proposal_;
};

} // namespace

std::optional<std::uint64_t>
restore_together(const RunFolder& folder, const ManagerOptions& options, const GroupRestore& work) {
  return Restoration(folder, options, work).run();
}

} // namespace dscheckpoint::checkpoint
