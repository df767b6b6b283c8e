const FOLLOW_MILLISECONDS = 2000;
let data = JSON.parse($("#data").textContent);
let unscrolled = 0; // A browser scrolls by whole pixels. The rest waits for the next update, or the page would creep.

function showAll() {
  showVerdict();
  showScores();
  showRecall();
  showCauses();
  showDifferences();
  showTraining();
  showTime();
  showEpisodes();
}

// What the reader is looking at stays where it is on the screen, whatever grows above it.
function showInPlace() {
  const candidates = ["#list > [open]", ".grid > *, #list > *", "section"].flatMap((each) => [...document.querySelectorAll(each)]);
  const anchors = scrollY ? candidates.filter(isInView).map((node) => [node, node.getBoundingClientRect().top]) : [];
  showAll();
  const [anchor, top] = anchors.find(([node]) => node.isConnected) ?? [];
  if (!anchor) return;
  const shift = () => anchor.getBoundingClientRect().top - top + unscrolled;
  scrollBy(0, shift());
  unscrolled = shift() % 1;
}

// Gives what keeps the page from being up to date, if anything does.
async function catchUp() {
  try {
    const reply = await fetch(`data?unless=${data.version}`);
    if (!reply.ok) return `The runs cannot be read just now, so this is their last state. ${await reply.text()}`;
    if (reply.status === 204) return "";
    data = await reply.json();
  } catch {
    return "The server of this page has stopped, so this is the last state that it sent.";
  }
  showInPlace();
  return "";
}

async function follow() {
  try {
    const trouble = document.hidden ? "" : await catchUp();
    Object.assign($("#trouble"), { hidden: !trouble, textContent: trouble });
  } finally {
    setTimeout(follow, FOLLOW_MILLISECONDS);
  }
}

$("#following").hidden = !data.version;
showAll();
if (data.version) follow();
