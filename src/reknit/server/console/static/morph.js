// Makes one element like another by changing only what differs, so that focus, scrolling and typing survive.

export function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  const scripted = old.hasAttribute("data-own-children");
  for (const { name } of scripted ? [] : [...old.attributes]) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && !(scripted && name === "class")) old.setAttribute(name, value);
  }
  if (!scripted) morphChildren(old, fresh);
}

// An element with an id only ever stands for that one thing, so no button changes its meaning under a finger.
function morphChildren(old, fresh) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...old.children].filter((one) => one.id)) {
    if (wanted.has(child.id)) byId.set(child.id, child);
    else child.remove();
  }
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const twin = child.id ? byId.get(child.id) : next?.nodeName === child.nodeName && !next.id ? next : null;
    while (child.id && twin && next && next !== twin && !next.id) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    if (twin && twin === next) next = next.nextSibling;
    else old.insertBefore(twin ?? child, next);
    if (twin) morph(twin, child);
  }
  while (next) {
    const stale = next;
    next = next.nextSibling;
    stale.remove();
  }
}
