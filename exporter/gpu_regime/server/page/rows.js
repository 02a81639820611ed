// Which rows are open. The address names the one that was opened last, so that it can be shared.

import { anchor } from "./words.js";

export class OpenRows {
  opened = new Set(); // in the order of their opening
  unknown = null; // what the address named, if that is not here
  hasStarted = false;

  // Opens the GPU that the address names, and gives it. If it names none at first, `usual` opens.
  follow(gpus, usual) {
    const wanted = location.hash.slice(1);
    const named = gpus.find((gpu) => [anchor(gpu), gpu.uuid].includes(wanted));
    const chosen = named ?? (this.hasStarted ? null : usual);
    this.hasStarted = true;
    if (named) {
      this.open(anchor(named));
    } else {
      // `usual` stays out of the address, or a reload would scroll away from the warnings.
      if (!wanted) this.opened.clear();
      if (chosen) this.opened.add(anchor(chosen));
      this.unknown = wanted ? `#${wanted}` : null;
    }
    return named;
  }

  open(id) {
    this.opened.delete(id);
    this.toggle(id);
  }

  toggle(id) {
    if (!this.opened.delete(id)) this.opened.add(id);
    this.unknown = null;
    const address = new URL(location.href);
    address.hash = [...this.opened].at(-1) ?? "";
    history.replaceState(null, "", address);
  }
}
